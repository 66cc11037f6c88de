"""Moves real pretrained models to Megatron, and compares the loss on one text: `python tests/tools/pretrained.py`.

It downloads the models from the Hugging Face hub, so it runs outside CI.
"""

import json
import os
import shlex
import sys
import tempfile
from pathlib import Path

import torch
import transformers

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT / "tests"))
LENGTH = 64
#: Dropout would make the loss random.
MODELS = {
    "HuggingFaceTB/SmolLM2-135M": {},
    "openai-community/gpt2": dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0),
}


def losses(name, changes, folder):
    import lrshim
    from support import loops

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **changes)
    text = transformers.AutoTokenizer.from_pretrained(name)((ROOT / "LICENSE").read_text()[2000:4000]).input_ids
    tokens = torch.tensor([text[: LENGTH + 1]])
    with torch.no_grad():
        own = model(tokens, labels=tokens).loss.item()
    model.save_pretrained(folder / "weights")
    del model
    schedule = {"scheduler": "transformers.cosine", "settings": {"num_warmup_steps": 0, "num_training_steps": 2}}
    lrshim.convert(folder / "weights", "megatron", output=folder / "out", **schedule, step=1, lr=1e-5, batch_size=1)
    flags = shlex.split((folder / "out/lrshim-megatron-flags.txt").read_text())
    loop = f"--seq-length {LENGTH} --micro-batch-size 1 --no-bias-swiglu-fusion"
    run = loops.megatron(loop, *flags, "--load", folder / "out", text=tokens[0].tolist())
    return own, run.of("loss")[0]


def main(names):
    worst = 0.0
    for name in names or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["LRSHIM_TEST_RUNS"] = folder
            own, theirs = losses(name, MODELS.get(name, {}), Path(folder))
        print(json.dumps({"model": name, "transformers": own, "megatron": theirs, "gap": abs(own - theirs)}))
        worst = max(worst, abs(own - theirs))
    return worst > 1e-4


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

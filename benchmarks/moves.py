"""Moving a real ZeRO-2 checkpoint, beside `cp` and DeepSpeed's `ds_to_universal` and `zero_to_fp32.py`."""

import sys
import tempfile
from pathlib import Path

from measure import LRSHIM, copying, header, in_turn, once, row

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

_LAYERS = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 4}
#: Llamas whose checkpoints take these many MB.
SIZES = {
    "30 MB": {**_LAYERS, "hidden_size": 160, "intermediate_size": 576, "vocab_size": 1400},
    "300 MB": {**_LAYERS, "hidden_size": 512, "intermediate_size": 1792, "vocab_size": 4400},
}
_REPEATS = 3


def fused(weights, folder):
    """As a converter to Megatron lays them out: heads interleaved, the gate joined, the vocabulary padded."""
    import torch
    from safetensors.torch import load_file, save_file

    held = load_file(weights / "model.safetensors")
    for name in [name for name in held if "q_proj" in name]:
        parts = [held.pop(name.replace("q_proj", f"{kind}_proj")) for kind in "qkv"]
        held[name.replace("q_proj", "qkv")] = torch.cat([p.unflatten(0, (2, -1)) for p in parts], 1).flatten(0, 1)
    for name in [name for name in held if "gate_proj" in name]:
        held[name.replace("gate_proj", "fc1")] = torch.cat([held.pop(name), held.pop(name.replace("gate_", "up_"))])
    embedding = held["model.embed_tokens.weight"]
    if torch.equal(held.get("lm_head.weight", embedding), embedding):
        held.pop("lm_head.weight", None)
    held["model.embed_tokens.weight"] = torch.nn.functional.pad(embedding, (0, 0, 0, 128 - len(embedding) % 128))
    folder.mkdir()
    save_file({f"fused.{name}": tensor for name, tensor in held.items()}, folder / "model.safetensors")
    return folder


def _moves(run, weights, folder, out):
    """Return each move's source and its command. The two later sources are lrshim's own outputs of the same run."""
    whole = ["--model", weights, "--batch-size", "12"]
    for to in ("transformers", "megatron"):
        once([*LRSHIM, "convert", run, *whole, "--to", to, "-o", folder / to])
    into = ["--into", fused(weights, folder / "fused"), "--ignore", "padded-vocabulary"]
    moves = {
        "ZeRO to universal": (run, []),
        "ZeRO to Trainer": (run, [*whole, "--to", "transformers"]),
        "ZeRO to Megatron": (run, [*whole, "--to", "megatron"]),
        "ZeRO `--into` a fused layout": (run, [*into, "--to", "deepspeed"]),
        "Trainer to Accelerate": (folder / "transformers", ["--to", "transformers", "--layout", "accelerate"]),
        "Megatron to Trainer": (folder / "megatron", ["--to", "transformers"]),
    }
    return {move: (source, [*LRSHIM, "convert", source, *flags, "-o", out]) for move, (source, flags) in moves.items()}


def _measure(sizes):
    """Return the cost of each move and of copying its source, and the costs of DeepSpeed's two tools."""
    from support import loops

    with tempfile.TemporaryDirectory() as name:
        run, weights, out = (Path(name, part) for part in ("run", "run.weights", "out"))
        loops.whole_run("engine", 2, stage=2, sizes=sizes, save=run, save_at=4, until=5)
        moves = _moves(run, weights, Path(name), out)
        sources = list(dict.fromkeys(source for source, _ in moves.values()))
        costs = in_turn([*(copying(s, out) for s in sources), *(words for _, words in moves.values())], _REPEATS, out)
        ours = {
            move: (cost, costs[sources.index(source)])
            for (move, (source, _)), cost in zip(moves.items(), costs[len(sources) :], strict=True)
        }
        folders = ["--input_folder", run / "global_step4", "--output_folder", out / "global_step4"]
        universal = [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal", *folders, "--inject_missing_state"]
        theirs = in_turn([universal, [sys.executable, run / "zero_to_fp32.py", run, out]], _REPEATS, out)
        return ours, dict(zip(("`ds_to_universal`", "`zero_to_fp32.py`"), theirs, strict=True))


def main():
    (small, _), (large, tools) = map(_measure, SIZES.values())
    header("Move", "30 MB (s)", "300 MB (s)", "`cp` and `sync`, 300 MB (s)", "Slope against `cp`", "Memory (MiB)")
    for move, (cost, cp) in large.items():
        slope = (cost.wall - small[move][0].wall) / (cp.wall - small[move][1].wall)
        row(move, *(f"{x:.2f}" for x in (small[move][0].wall, cost.wall, cp.wall)), f"{slope:.1f}", f"{cost.mib:.0f}")
    print()
    header("DeepSpeed's tool", "300 MB (s)", "Memory (MiB)", "lrshim's move", "Times faster")
    for (tool, cost), move in zip(tools.items(), ("ZeRO to universal", "ZeRO to Trainer"), strict=True):
        row(tool, f"{cost.wall:.2f}", f"{cost.mib:.0f}", move, f"{cost.wall / large[move][0].wall:.1f}")

"""Moving Adam's state out of a real ZeRO-2 checkpoint, beside `cp` and DeepSpeed's `ds_to_universal`."""

import sys
import tempfile
from pathlib import Path

from measure import LRSHIM, copying, header, in_turn, once, row

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

_LAYERS = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 4}
#: Llamas whose checkpoints take these many MB. In the last, one tensor is nearly all of it.
SIZES = {
    "30 MB": {**_LAYERS, "hidden_size": 160, "intermediate_size": 576, "vocab_size": 1400},
    "300 MB": {**_LAYERS, "hidden_size": 512, "intermediate_size": 1792, "vocab_size": 4400},
    "300 MB, one tensor": {"hidden_size": 96, "vocab_size": 193_000, "tie_word_embeddings": True},
}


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


def main():
    from support import loops

    header(
        "Checkpoint",
        "Move",
        "Wall (s)",
        "Against `cp` and `sync`",
        "Times faster than `ds_to_universal`",
        "Memory (MiB)",
    )
    for label, sizes in SIZES.items():
        with tempfile.TemporaryDirectory() as name:
            run, weights, out = (Path(name, part) for part in ("run", "run.weights", "out"))
            loops.whole_run("engine", 2, stage=2, sizes=sizes, save=run, save_at=4, until=5)
            moving = [*LRSHIM, "convert", run, "--optimizer", "--ignore", "padded-vocabulary", "-o", out, "--to"]
            whole = [*LRSHIM, "convert", run, "--model", weights, "--batch-size", "12", "-o", out, "--to"]
            moves = {
                "To universal": [*moving, "deepspeed", "--into", run],
                "To Trainer": [*moving, "transformers", "--into", weights],
                "To Trainer, with no `--into`": [*whole, "transformers"],
                "To Megatron, with no `--into`": [*whole, "megatron"],
                "To a fused layout": [*moving, "deepspeed", "--into", fused(weights, Path(name, "fused"))],
            }
            moves = {move: words for move, words in moves.items() if "one tensor" not in label or "Trainer" not in move}
            cp, *ours = in_turn([copying(run, out), *moves.values()], 1 if "one tensor" in label else 2, out)
            folders = ["--input_folder", run / "global_step4", "--output_folder", out / "global_step4"]
            theirs = once(
                [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal", *folders, "--inject_missing_state"]
            )
            row(label, "`cp` and `sync`", f"{cp.wall:.2f}", "", "", "")
            row("", "`ds_to_universal`", f"{theirs.wall:.2f}", "", "", f"{theirs.mib:.0f}")
            for move, cost in zip(moves, ours, strict=True):
                row(
                    "",
                    move,
                    f"{cost.wall:.2f}",
                    f"{cost.wall / cp.wall:.1f}",
                    f"{theirs.wall / cost.wall:.0f}",
                    f"{cost.mib:.0f}",
                )

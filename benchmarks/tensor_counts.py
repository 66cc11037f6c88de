"""Planning a move with as many tensors as a large mixture of experts has.

Every tensor is tiny, and nothing is written.
"""

import sys
import tempfile
from pathlib import Path

from measure import header, once, row

COUNTS = (5_000, 50_000)
_EXPERTS = 128
#: Does all that `lrshim convert` does before its first write.
_PLANS = """
import sys
from lrshim import cli
from lrshim.writing.destination import Destination
Destination.staged = lambda *arguments: sys.exit(0)
cli.program()
"""


def _save(model, folder):
    import torch

    optimizer = torch.optim.AdamW(model.named_parameters(), weight_decay=0, foreach=True)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step(), scheduler.step()
    folder.mkdir(exist_ok=True)
    torch.save(optimizer.state_dict(), folder / "optimizer.pt")
    torch.save(scheduler.state_dict(), folder / "scheduler.pt")


def stacked_experts(count, folder):
    """A Qwen3-MoE, whose file has a tensor for each expert's matrix, and whose parameters stack those."""
    import transformers

    sizes = {"hidden_size": 4, "moe_intermediate_size": 2, "head_dim": 2, "vocab_size": 8, "num_experts": _EXPERTS}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": round(count / (3 * _EXPERTS))}
    model = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**sizes, **heads))
    _save(model, folder)
    model.save_pretrained(folder)


def separate_parameters(count, folder):
    """A model in which each of those tensors is a parameter, with two moments and a step of its own."""
    import torch
    from safetensors.torch import save_file

    model = torch.nn.Sequential(*(torch.nn.Linear(4, 2, bias=False) for _ in range(count)))
    _save(model, folder)
    save_file(model.state_dict(), folder / "model.safetensors")
    (folder / "names.txt").write_text("\n".join(model.state_dict()))


MOVES = {
    "Stacked experts, to Megatron": (stacked_experts, "megatron"),
    "A parameter each, to Lightning": (separate_parameters, "lightning"),
}


def planning(folder, to):
    facts = ["--batch-size", 8, "--until", 10, "--tolerance", 1]
    facts += (word for names in folder.glob("names.txt") for word in ("--names", names))
    return [sys.executable, "-c", _PLANS, "convert", folder, "--to", to, *facts, "-o", f"{folder}-out"]


def main():
    header("Move", "Tensors", "Planning (s)", "Memory (MiB)")
    for label, (make, to) in MOVES.items():
        for count in COUNTS:
            with tempfile.TemporaryDirectory() as name:
                make(count, folder := Path(name, "run"))
                cost = once(planning(folder, to))
            row(label, f"{count:,}", f"{cost.wall:.1f}", f"{cost.mib:.0f}")

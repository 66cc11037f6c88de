"""Megatron's real dist_checkpointing: save a checkpoint, and load copies that took another's schedule."""

import json
from pathlib import Path
from unittest import mock

import torch
from megatron.core import dist_checkpointing

from support.checkpoints import megatron_state, resumed_megatron
from support.commands import as_json
from support.runs import megatron_settings


def weights(values):
    return {"weight": dist_checkpointing.ShardedTensor.from_rank_offsets("weight", values)}


def sharded(optimizer):
    """As the distributed optimizer saves its groups by default."""
    key = "optimizer.distributed.dp_group_idx_0.optimizer"
    return {"optimizer": dist_checkpointing.mapping.ShardedObject(key, optimizer, (1,), (0,))}


def load(root, template):
    iteration = int((root / "latest_checkpointed_iteration.txt").read_text())
    torch.serialization.add_safe_globals([type(megatron_state()["args"])])
    return dist_checkpointing.load({"model": weights(torch.zeros(6)), **template}, str(root / f"iter_{iteration:07d}"))


def round_trip(name):
    folder = Path(name, "iter_0000030")
    folder.mkdir(parents=True)
    Path(name, "latest_checkpointed_iteration.txt").write_text("30")
    state = {**megatron_state(30, megatron_settings(max_lr=5e-4)), "model": weights(torch.arange(6.0))}
    if name == "sharded":
        state["optimizer"] = sharded(state["optimizer"]["optimizer"])
    with mock.patch("torch.cuda.synchronize"), mock.patch("torch.cuda.current_device", return_value="cpu"):
        dist_checkpointing.save(state, str(folder))
    out = as_json("convert", "source", "--to", "megatron", "--into", name, "-o", f"{name}-converted")
    loaded = load(Path(f"{name}-converted"), {"optimizer": sharded(None)} if name == "sharded" else {})
    return {
        "resumed": resumed_megatron(loaded, out["launch"]).take(14),
        "weight": loaded["model"]["weight"].tolist(),
        "progress": [loaded["iteration"], loaded["args"].consumed_train_samples, loaded["args"].lr],
    }


def main():
    torch.distributed.init_process_group("gloo")
    Path("report.json").write_text(json.dumps({name: round_trip(name) for name in ("common", "sharded")}))


if __name__ == "__main__":
    main()

"""One conversion on two ranks, and a projection for models that are too large to write here."""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from measure import LRSHIM, header, in_turn, once, row
from moves import SIZES

_LLAMA = {"num_key_value_heads": 8, "vocab_size": 128256, "model_type": "llama", "architectures": ["LlamaForCausalLM"]}
MODELS = {
    "70B": {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64},
    "405B": {"hidden_size": 16384, "intermediate_size": 53248, "num_hidden_layers": 126, "num_attention_heads": 128},
}
#: Each rank runs this at its start. It keeps the rank on one core, as if on a node of its own, and times the writing.
_ON_ONE_CORE = """
import os, sys, time
if "lrshim" in sys.orig_argv and "torch.distributed.run" not in sys.orig_argv:
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[int(os.environ.get("RANK", 0))]])
    from lrshim.writing import workers

    def timed(job, *others, run=workers.run):
        start = time.perf_counter()
        finished = run(job, *others)
        with open(os.environ["LRSHIM_TIMES"], "a") as log:
            print(time.perf_counter() - start, file=log)
        return finished

    workers.run = timed
"""


def _launcher(ranks):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", ranks]
    return [sys.executable, *torchrun, "-m", "lrshim"] if ranks > 1 else LRSHIM


def _two_ranks(folder):
    """Print the measured table, and return the bytes that one core writes in a second."""
    from support import loops

    run, out, times = folder / "run", folder / "out", folder / "times"
    loops.whole_run("engine", 2, stage=2, sizes=SIZES["300 MB"], save=run, save_at=4, until=5)
    once([*LRSHIM, "convert", run, "--model", f"{run}.weights", "--to", "megatron", "-o", folder / "megatron"])
    (folder / "sitecustomize.py").write_text(_ON_ONE_CORE)
    header("Ranks, one core each", "Whole command (s)", "Writing (s)", "Speed-up of writing", "Shares", "Memory (MiB)")
    variables = {"PYTHONPATH": str(folder), "LRSHIM_TIMES": str(times), "GLOO_SOCKET_IFNAME": "lo"}
    writing = {}
    for ranks in (1, 2):
        words = [*map(str, [*_launcher(ranks), "convert", folder / "megatron", "--to", "transformers", "-o", out])]
        with mock.patch.dict(os.environ, variables):
            (cost,) = in_turn([words], 3, out)
            each = list(map(float, times.read_text().split()))
            sizes = json.loads(subprocess.check_output([*words, "--json"], stderr=subprocess.DEVNULL))["bytes_by_rank"]
        out.rename(folder / f"out-{ranks}"), times.unlink()
        writing[ranks] = sorted(max(each[start : start + ranks]) for start in range(0, len(each), ranks))[1]
        shares = ", ".join(f"{size / sum(sizes):.0%}" for size in sizes)
        speed_up = writing[1] / writing[ranks]
        row(ranks, f"{cost.wall:.2f}", f"{writing[ranks]:.2f}", f"{speed_up:.1f}", shares, f"{cost.mib:.0f}")
    return sum(sizes) / writing[1]


def _hollow_run(sizes, folder):
    """Save a Trainer checkpoint whose tensors are holes in sparse files, so that it takes no room."""
    import transformers

    from lrshim.formats import content, safetensors, tensors
    from lrshim.formats.torchfile.file import new_content
    from lrshim.frameworks.transformers import model
    from lrshim.optimizer import state_dict
    from lrshim.optimizer.kinds import Hyperparameters
    from lrshim.optimizer.state import OptimizerState, ParameterGroup, ParameterState

    def write(path, pieces):
        with path.open("wb") as out:
            for piece in pieces:
                tensor = getattr(piece, "tensor", piece)
                if not isinstance(tensor, tensors.Tensor):
                    out.write(getattr(piece, "data", piece))
                elif tensor.shape:
                    out.seek(content.size_of(piece), os.SEEK_CUR)
                else:
                    out.write(content.to_bytes([tensor]))
            out.truncate()

    def parameter(name):
        return ParameterState(
            name, {slot: tensors.filled(known.shapes[name]) for slot in ("exp_avg", "exp_avg_sq")}, step=5
        )

    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({**_LLAMA, **sizes}))
    known = model.at(folder)
    settings = (Hyperparameters(0.9, 0.95, 1e-8, decay) for decay in (0.1, 0.0))
    groups = (
        ParameterGroup(own, tuple(map(parameter, names))) for own, names in zip(settings, known.groups, strict=True)
    )
    state = state_dict.new(OptimizerState("", tuple(groups)), [{"lr": 1e-4, "initial_lr": 1e-4}] * 2, None)
    write(folder / "optimizer.pt", new_content(state))
    write(
        folder / "model.safetensors", safetensors.new_content({n: tensors.filled(s) for n, s in known.shapes.items()})
    )
    schedule = {"base_lrs": [1e-4] * 2, "last_epoch": 5, "_last_lr": [1e-4] * 2, "lr_lambdas": [{}, {}]}
    write(folder / "scheduler.pt", new_content(schedule))
    transformers.TrainerState(global_step=5, max_steps=10).save_to_json(folder / "trainer_state.json")


def _project(folder, bytes_a_second):
    from lrshim.commands import convert
    from lrshim.run.overrides import Overrides
    from lrshim.writing import items, output, stamps

    header(
        "Model", "Output", "Files", "Planning (s)", "Processes", "Busiest writes", "Projected time", "Storage must give"
    )
    for name, sizes in MODELS.items():
        _hollow_run(sizes, folder / name)
        start, facts = (
            time.perf_counter(),
            Overrides.from_keywords({"scheduler": "transformers.constant", "batch_size": 8}),
        )
        with mock.patch.object(output, "execute", return_value=None):
            plan = convert.convert(convert.Request(folder / name, "megatron", folder / "out"), facts).plan
        whole = items.outline(plan)
        cut = items.cut(plan, whole, link=False, in_parts=True)[0]
        stamps.take(cut, link=False)
        planning = time.perf_counter() - start
        for ranks in (1, 8, 64):
            busiest = max(sum(item.size for item in own.values()) for own in items.share(dict(enumerate(cut)), ranks))
            seconds = busiest / bytes_a_second
            model = (
                (name, f"{whole.size / 1e12:.1f} TB", len(whole.files), f"{planning:.0f}") if ranks == 1 else [""] * 4
            )
            minutes = math.ceil((planning + seconds) / 6) / 10
            row(*model, ranks, f"{busiest / 1e9:,.0f} GB", f"{minutes:g} min", f"{whole.size / seconds / 1e9:.1f} GB/s")


def main():
    with tempfile.TemporaryDirectory() as name:
        bytes_a_second = _two_ranks(Path(name))
        print()
        _project(Path(name), bytes_a_second)

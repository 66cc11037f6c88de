"""Records the originals that no package ships, as tests/data/originals.json.

    LRSHIM_ORIGINALS=FOLDER PYTHONPATH=tests python tests/tools/record_originals.py

FOLDER holds a copy of each file in FILES. With the variable set, the test suite also uses them as stock targets.
"""

import importlib.util
import json
import sys
from functools import cache
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import torch

from support import zoo
from support.runs import ORIGINALS, Run, is_packaged
from support.schedules import BATCH, MEGATRON

#: By label or by framework: the file's name in the folder, and what it is a copy of.
FILES = {
    "colossalai.AnnealingLR": ("colossalai_annealing_lr.py", "the AnnealingLR of ColossalAI's BERT tutorial"),
    "cpm": ("cpm_lr_scheduler.py", "CPM's lr_scheduler.py"),
    "epoch": ("epoch_scheduler.py", "the MAE-style scheduler and its drivers"),
    "llm_studio": ("llm_studio_schedulers.py", "H2O LLM Studio's schedulers.py"),
    "pixart": ("pixart_lr_scheduler.py", "PixArt's lr_scheduler.py"),
    "megatron.AnnealingLR": ("megatron_v2.py", "megatron/learning_rates.py at Megatron-LM v2.6"),
    "megatron.AnnealingLR_v1": ("megatron_v1.py", "megatron/learning_rates.py at Megatron-LM v1.0"),
    MEGATRON + "+0.21": ("megatron_0_21.py", "optimizer_param_scheduler.py of megatron-core 0.21.0"),
    "megatron.BigScienceAnnealingLR": ("bigscience.py", "megatron/learning_rates.py at BigScience's 8387ae17"),
    "megatron.DeepSpeedOptimizerParamScheduler": (
        "megatron_deepspeed.py",
        "megatron/optimizer_param_scheduler.py at Megatron-DeepSpeed's 4efb479d",
    ),
    "neox.AnnealingLR": ("neox.py", "megatron/learning_rates.py at GPT-NeoX's ea7aefd8"),
    "neox.AnnealingLR_v1": ("neox_v2_0.py", "megatron/learning_rates.py at GPT-NeoX v2.0"),
}
SEQUENCE = 16
#: The launch arguments that the token-counting forks read.
launch = SimpleNamespace(lr_decay_tokens=None, lr_warmup_tokens=None, consumed_train_tokens=0)


def _entry(label):
    return FILES.get(label) or FILES[label.partition(".")[0]]


@cache
def module(file_name):
    megatron = ModuleType("megatron")
    megatron.print_rank_0, megatron.get_args = lambda *text: None, lambda: launch
    spec = importlib.util.spec_from_file_location(file_name[:-3], Path(ORIGINALS) / file_name)
    loaded = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    before = sys.modules.get("megatron")
    old_style = "from megatron import" in Path(spec.origin).read_text()
    if old_style:
        sys.modules["megatron"] = megatron
    spec.loader.exec_module(loaded)
    if old_style:
        sys.modules.pop("megatron")
        sys.modules.update({"megatron": before} if before else {})
    if hasattr(loaded, "bmt"):
        loaded.bmt = SimpleNamespace(print_rank=lambda *text: None)
    return loaded


def original(label):
    name = label.partition("+")[0].partition(".")[2].removesuffix("_v1")
    return getattr(module(_entry(label)[0]), name.removeprefix("BigScience").removeprefix("DeepSpeed"))


def _record_case(label, seed):
    case, facts = zoo.draw(label, seed), {}
    forked = "BigScience" in label or "DeepSpeed" in label
    if forked:
        launch.consumed_train_tokens = 0
        launch.lr_decay_tokens = (case.length - 2) * BATCH * SEQUENCE + 7 if seed % 4 else None
        launch.lr_warmup_tokens = 3 * BATCH * SEQUENCE + 5 if "DeepSpeed" in label and seed % 4 == 1 else None
        facts = {"lr_decay_tokens": launch.lr_decay_tokens, "seq_length": SEQUENCE}
    run = Run(case.name, case.settings, lambda name: original(label), case.bases, case.groups)
    if label.endswith("_v1"):
        run.name = "counted in iterations"
    early = dict(run.scheduler.state_dict()) if forked else None
    if forked:
        step = run.step

        def step_with_tokens():
            launch.consumed_train_tokens += BATCH * SEQUENCE
            step()

        run.step = step_with_tokens
    return {"settings": case.settings, "facts": facts, "first_state": early, **zoo.observe(case, run)}


def _record_drivers():
    from support.drivers import CONFIGURATIONS, train

    return {name: train(module(FILES["epoch"][0]), **options) for name, options in CONFIGURATIONS.items()}


def _check_cpm_on_our_base():
    """CPM's own file must run unchanged on lrshim's base class."""
    import lrshim.bmtrain

    with mock.patch("bmtrain.lr_scheduler.WarmupLRScheduler", lrshim.bmtrain.WarmupLRScheduler):
        rebased = module.__wrapped__(FILES["cpm"][0])
    for label in (name for name in zoo.ADAPTED if name.startswith("cpm.")):
        kind = getattr(rebased, label.partition(".")[2])
        assert issubclass(kind, lrshim.bmtrain.WarmupLRScheduler)
        for seed in range(zoo.RECORDED_SEEDS):
            case, expected = zoo.draw(label, seed), _record_case(label, seed)
            assert zoo.observe(case, case.run(lambda name, kind=kind: kind))["rates"] == expected["rates"]


def main():
    labels = [*(name for name in zoo.ADAPTED if not is_packaged(name)), *zoo.RECORDED_ONLY]
    recorded = {
        label: {
            "original": _entry(label)[1],
            "signature": zoo.signature(original(label)),
            "cases": [_record_case(label, seed) for seed in range(zoo.RECORDED_SEEDS)],
        }
        for label in labels
    }
    _check_cpm_on_our_base()
    recorded["drivers"] = {"torch": torch.__version__, **_record_drivers()}
    lines = (f"{json.dumps(label)}: {json.dumps(entry, separators=(',', ':'))}" for label, entry in recorded.items())
    zoo.RECORDINGS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()

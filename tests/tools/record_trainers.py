"""Records the rates of trainers that are too heavy for CI, from their own source.

    pip install --no-deps --target SITE torchtitan==0.4.0 ai2-olmo-core==3.0.0 nemo_toolkit==2.5.3 verl==0.9.1
    pip install --no-deps --target OLD/RELEASE PACKAGE==RELEASE  # torchtitan 0.1.0 and 0.2.2, verl 0.4.1 and 0.6.1
    python tests/tools/record_trainers.py SITE OLD

Each module is run without its imports from its own package, which need a GPU's libraries.
"""

import ast
import enum
import json
import logging
import math
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch
import yaml

RECORDED = Path(__file__).parents[1] / "data/trainers.json"
TOTAL, PEAK, TOKENS = 60, 1e-3, 96
TITAN = [
    {"warmup_steps": 10, "decay_type": "cosine", "min_lr_factor": 0.1},
    {"warmup_steps": 7, "decay_ratio": 0.2},
    {"warmup_steps": 0, "decay_type": "sqrt", "decay_ratio": 0.55, "min_lr_factor": 0.3, "total_steps": 50},
    {"warmup_steps": 1, "decay_ratio": 0.0, "min_lr_factor": 0.5},
    {"warmup_steps": 40, "decay_ratio": 0.8},
    {},
]
OLMO = [
    ("ConstantScheduler", {}),
    ("ConstantWithWarmup", {"warmup_fraction": 0.21, "warmup_min_lr": 1e-5}),
    ("CosWithWarmup", {"warmup": 10}),
    ("CosWithWarmup", {"warmup": 1000, "units": "tokens", "t_max": 5000, "alpha_f": 0.0}),
    ("LinearWithWarmup", {"warmup_steps": 9, "alpha_f": 0.2}),
    ("HalfCosWithWarmup", {"warmup": 10}),
    ("InvSqrtWithWarmup", {"warmup": 10}),
    ("WSD", {"warmup": 10, "decay_fraction": 0.2}),
    ("WSD", {"warmup": 40, "decay": 30, "decay_fraction": None, "decay_min_lr": 1e-5}),
    ("WSD", {"warmup_fraction": 0.1, "units": "tokens"}),
    ("PowerLR", {"warmup": 8, "decay_fraction": 0.25}),
    ("CosWithWarmupAndLinearDecay", {"warmup": 5, "decay_fraction": 0.3}),
]
NEMO = [
    {"warmup_steps": 10, "min_lr": 1e-4},
    {"warmup_steps": 10, "constant_steps": 20, "min_lr": 1e-4},
    {},
    {"warmup_steps": 9, "constant_steps": 800, "min_lr": 1e-5},
]
VERL = [
    ("cosine", {"num_warmup_steps": 10, "min_lr_ratio": 0.1}),
    ("cosine", {"num_warmup_steps": 7, "num_cycles": 1.25, "zero_indexed_step": False}),
    ("constant", {"num_warmup_steps": 12}),
]
#: The releases that are configured in TOML, each with its name for the floor.
TITAN_FLOORS = {"0.1.0": "lr_min", "0.2.2": "min_lr_factor"}
#: The release of fsdp_sft_trainer, and overrides of its own config. An epoch has PER_EPOCH steps.
VERL_SFT = [
    ("0.4.1", {}),
    ("0.4.1", {"optim.lr_scheduler": "wsd", "optim.warmup_steps_ratio": 0.2}),
    ("0.4.1", {"trainer.total_epochs": 6, "trainer.total_training_steps": TOTAL}),
    ("0.6.1", {"optim.lr_warmup_steps_ratio": 0.05, "optim.min_lr_ratio": 0.3, "optim.lr_warmup_steps": 30}),
]
PER_EPOCH = 15


def module_at(path, **stand_ins):
    module = sys.modules[path.stem] = ModuleType(path.stem)
    vars(module).update(logger=logging.getLogger(), **stand_ins)
    for node in ast.parse(path.read_text()).body:
        own = isinstance(node, ast.ImportFrom) and (node.level or node.module.split(".")[0] in path.parts)
        with suppress(Exception):
            exec(compile(ast.Module([] if own else [node], []), path, "exec", flags=0x1000000), vars(module))
    return module


def optimizer():
    return torch.optim.SGD([{"params": [torch.nn.Parameter(torch.ones(1))], "lr": lr} for lr in (PEAK, PEAK / 2)])


def stepped(made, scheduler, save=lambda: None):
    rates, state = [], None
    for update in range(TOTAL):
        state = save() if update == 5 else state
        rates.append([group["lr"] for group in made.param_groups])
        scheduler.step()
    return {"rates": rates, "state": state}


def titan(site):
    base = type("Configurable", (), {"Config": object})
    module = module_at(site / "torchtitan/components/optim/lr_scheduler.py", Configurable=base)
    for settings in TITAN:
        scheduler = module.LRSchedulersContainer.Config(**settings).build(
            optimizers=[made := optimizer()], training_steps=TOTAL
        )
        yield {"settings": settings, **stepped(made, scheduler, scheduler.state_dict)}


def olmo(site):
    registry = type("Registrable", (), {"register": staticmethod(lambda name: lambda kind: kind)})
    names = {
        "StrEnum": enum.StrEnum,
        "Config": type("Config", (), {}),
        "LR_FIELD": "lr",
        "INITIAL_LR_FIELD": "initial_lr",
    }
    module = module_at(site / "olmo_core/optim/scheduler.py", Registrable=registry, **names)
    for name, settings in OLMO:
        scheduler, groups, rates = getattr(module, name)(**settings), optimizer().param_groups, []
        for step in range(1, TOTAL + 1):
            lengths = {"max_steps": TOTAL, "max_tokens": TOTAL * TOKENS}
            trainer = SimpleNamespace(global_step=step, global_train_tokens_seen=step * TOKENS, **lengths)
            rates.append([scheduler.set_lr(group, trainer) for group in groups])
        yield {"name": name, "settings": settings, "rates": rates}


def nemo(site):
    module = module_at(site / "nemo/core/optim/lr_scheduler.py")
    for settings in NEMO:
        scheduler = module.CosineAnnealing(made := optimizer(), max_steps=TOTAL, **settings)
        yield stepped(made, scheduler, scheduler.state_dict)


def verl(site):
    module = module_at(site / "verl/utils/torch_functional.py", math=math)
    for name, settings in VERL:
        total = {"num_training_steps": TOTAL} if name == "cosine" else {}
        scheduler = getattr(module, f"get_{name}_schedule_with_warmup")(made := optimizer(), **settings, **total)
        yield {"name": name, "settings": settings, **stepped(made, scheduler, scheduler.state_dict)}


def titan_toml(old):
    for release, floor in TITAN_FLOORS.items():
        module = module_at(old / release / "torchtitan/components/lr_scheduler.py")
        settings = {"warmup_steps": 3, "decay_ratio": 0.8, "decay_type": "cosine", floor: 0.1}
        own = SimpleNamespace(total_steps=None, **settings)
        job = SimpleNamespace(lr_scheduler=own, training=SimpleNamespace(steps=TOTAL))
        scheduler = module.build_lr_schedulers([made := optimizer()], *([job] if floor == "lr_min" else [own, TOTAL]))
        yield {"release": release, "settings": settings, **stepped(made, scheduler, scheduler.state_dict)}


def verl_sft(old):
    """Runs the lines of the trainer that build its scheduler, on its own config."""
    for release, overrides in VERL_SFT:
        package = old / release / "verl"
        config = yaml.safe_load((package / "trainer/config/sft_trainer.yaml").read_text())
        sections = {name: SimpleNamespace(**config[name]) for name in ("optim", "trainer")}
        for path, value in overrides.items():
            setattr(sections[path.partition(".")[0]], path.partition(".")[2], value)
        tree = ast.parse((package / "trainer/fsdp_sft_trainer.py").read_text())
        body = next(node.body for node in ast.walk(tree) if getattr(node, "name", "") == "_build_model_optimizer")
        start = next(i for i, line in enumerate(body) if ast.unparse(line).startswith("self.steps_per_epoch ="))
        trainer = SimpleNamespace(
            config=SimpleNamespace(**sections),
            optimizer=optimizer(),
            train_dataloader=range(PER_EPOCH),
            device_mesh=SimpleNamespace(get_rank=lambda: 1),
        )
        names = vars(module_at(package / "utils/torch_functional.py", math=math))
        exec(compile(ast.Module(body[start:], []), release, "exec"), {**names, "self": trainer})
        scheduler = trainer.lr_scheduler
        yield {"overrides": overrides, **stepped(trainer.optimizer, scheduler, scheduler.state_dict)}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    site, old = map(Path, sys.argv[1:])
    recorded = {record.__name__: list(record(site)) for record in (titan, olmo, nemo, verl)}
    recorded |= {record.__name__: list(record(old)) for record in (titan_toml, verl_sft)}
    RECORDED.write_text(json.dumps(recorded) + "\n")

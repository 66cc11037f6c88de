"""Launch commands and configs that tests of more than one tier read."""

import json

from lrshim.launch.arguments import ResumedCheckpoint
from lrshim.launch.user_launch import UserLaunch
from lrshim.run.config import NO_CONFIG
from lrshim.run.launch_record import NO_REQUIREMENTS
from lrshim.run.overrides import NO_OVERRIDES, Overrides
from support.schedules import DATA

TRAINER = "python train.py --output_dir out --learning_rate 2e-5 --max_steps 400 --warmup_steps 40"
AXOLOTL = "base_model: m\nlearning_rate: 2e-5\nwarmup_steps: 40\nmax_steps: 400\n"
FACTORY = "model_name_or_path: m\nstage: sft\nlearning_rate: 2.0e-5\nlr_scheduler_type: cosine\n"
ENGINE = '{"scheduler": {"type": "WarmupDecayLR", "params": {%s}}, "optimizer": {"params": {"lr": 1e-3}}}'
FLAGS = "--learning_rate 2e-5 --max_steps 400 --warmup_steps 40 --lr_scheduler_type cosine"
TITAN = "torchrun --nproc_per_node 2 -m torchtitan.train --job.config_file job.toml"
PPO = (
    "python3 -m verl.trainer.main_ppo actor_rollout_ref.actor.optim.lr=1e-3 "
    "actor_rollout_ref.actor.optim.lr_warmup_steps=12 trainer.default_local_dir=run trainer.n_gpus_per_node=2"
)


def toml(**sections):
    return "".join(
        f"[{name}]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in own.items())
        for name, own in sections.items()
    )


def fact(name, script, **facts):
    """A fact of the next launch; for one that is unknown, the flag that lrshim asks for."""
    launch = UserLaunch.from_path(script, Overrides.from_keywords(facts))
    config = launch.read(NO_OVERRIDES, ResumedCheckpoint(NO_CONFIG, NO_REQUIREMENTS))
    found = getattr(config if hasattr(config, name) else config.resume, name)
    return found.question.fact if found.question else found.value


def changed(name, folder, old, new):
    text = (DATA / "configs" / name).read_text()
    assert old in text
    (folder / name).write_text(text.replace(old, new))
    return folder / name


PLAIN = "python train.py --lr 1e-3 --train-iters 1000 --global-batch-size 8 --lr-decay-style cosine"

"""A launch is read as the real scheduler and torchrun's own parser would take it."""

import json

import pytest

import lrshim
from support.launches import AXOLOTL, ENGINE, FACTORY, FLAGS, TRAINER, fact
from support.runs import Run, stock
from support.schedules import HF_COSINE, HF_LINEAR, assert_same_rates, lengths, rates_of

DECAY = {"warmup_max_lr": 2e-5, "warmup_num_steps": 40, "total_num_steps": 400}
AUTOMATIC = json.dumps(dict.fromkeys(DECAY, "auto"))[1:-1]


@pytest.mark.parametrize(
    ("name", "text", "facts", "scheduler", "settings"),
    [
        ("a.yml", AXOLOTL, {}, HF_COSINE, lengths(40, 400)),
        ("a.sh", TRAINER, {}, HF_LINEAR, lengths(40, 400)),
        ("a.sh", f"{TRAINER} --lr_scheduler_t cosine", {}, HF_COSINE, lengths(40, 400)),
        ("a.sh", TRAINER.replace("python train.py", "swift sft"), {}, HF_COSINE, lengths(40, 400)),
        (
            "a.sh",
            "swift sft --warmup_steps 40 --external_plugins a.py b.py --learning_rate 2e-5 --max_steps 400",
            {},
            HF_COSINE,
            lengths(40, 400),
        ),
        (
            "a.yml",
            FACTORY + "warmup_ratio: 0.1\nnum_train_epochs: 3.0",
            {"settings": {"num_training_steps": 1000}},
            HF_COSINE,
            lengths(100, 1000),
        ),
        ("a.yml", FACTORY + "warmup_ratio: 0.1\nnum_train_epochs: 3.0", {"until": 1000}, HF_COSINE, lengths(100, 1000)),
        (
            "a.yml",
            FACTORY + "warmup_ratio: 0.1\nnum_train_epochs: 2.5",
            {"steps_per_epoch": 80},
            HF_COSINE,
            lengths(20, 200),
        ),
        (
            "a.sh",
            "llamafactory-cli train f.yaml max_steps=300\nllamafactory-cli export f.yaml",
            {},
            HF_COSINE,
            lengths(0, 300),
        ),
        (
            "a.sh",
            f"cat > b.sh <<'E'\n{TRAINER} --max_steps $N\nE\nsrun --export=ALL,N=300 ./b.sh",
            {},
            HF_LINEAR,
            lengths(40, 300),
        ),
        (
            "a.sh",
            TRAINER.replace("python", "accelerate launch --config_file runner.yaml"),
            {},
            "deepspeed.WarmupDecayLR",
            DECAY,
        ),
        ("a.sh", f"{TRAINER} --head_lr 1", {"ignore": ["head_lr"]}, HF_LINEAR, lengths(40, 400)),
        ("a.sh", TRAINER.replace("2e-5", "${LR:-3e-4}"), {"env": {"LR": "2e-5"}}, HF_LINEAR, lengths(40, 400)),
        ("a.sh", TRAINER.replace("2e-5", "${LR:-2e-5}"), {"env": {"LR": ""}}, HF_LINEAR, lengths(40, 400)),
        (
            "a.sh",
            f"cat > ds.json <<END\n{ENGINE % AUTOMATIC}\nEND\n{TRAINER} --deepspeed ds.json",
            {},
            "deepspeed.WarmupDecayLR",
            DECAY,
        ),
        (
            "ds.json",
            "# Hjson\n" + (ENGINE % json.dumps(DECAY)[1:-1]).replace(",", "\n"),
            {},
            "deepspeed.WarmupDecayLR",
            DECAY,
        ),
    ],
)
def test_the_scheduler_that_a_launch_builds(name, text, facts, scheduler, settings, write):
    write("f.yaml", FACTORY + "max_steps: 400")
    write("runner.yaml", "deepspeed_config: {deepspeed_config_file: engine.json}")
    write("engine.json", ENGINE % AUTOMATIC)
    state = lrshim.read(None, config=write(name, text), step=1, **facts)
    assert_same_rates(rates_of(state, 190), Run(scheduler, settings, stock, [2e-5]).take(191)[1:])


@pytest.mark.parametrize(
    "flags",
    ["", "--nproc_per_node 4", "--nproc-per-node=2 --nnodes=3", "--standalone --nproc_per_node 2", "--nnodes 2:2"],
)
@pytest.mark.parametrize("runner", ["torchrun", "python -m torch.distributed.run", "srun -n 7 torchrun"])
def test_torchruns_count_is_that_of_its_own_parser(runner, flags, write):
    from torch.distributed import run

    config = run.config_from_args(run.parse_args([*flags.split(), "train.py"]))[0]
    assert (
        fact("ranks", write("a.sh", f"{runner} {flags} train.py {FLAGS}")) == config.max_nodes * config.nproc_per_node
    )

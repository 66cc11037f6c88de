"""Launch files as people write them: each is read as its launcher would, or asked about."""

import json

import pytest

import lrshim
from support.commands import as_json, refusal
from support.launches import AXOLOTL, ENGINE, FACTORY, TRAINER, changed
from support.schedules import DATA

MEGATRON = "torchrun pretrain_gpt.py --lr 2e-4 --min-lr 1e-5 --train-iters 1000 --global-batch-size 8"
COSINE = f"{MEGATRON} --lr-decay-style cosine --lr-warmup-iters 100"


@pytest.mark.parametrize(
    ("name", "text", "step", "rates"),
    [
        ("a.yml", "lr_scheduler: cosine\nlearning_rate: 2e-5\nwarmup_steps: 40\nmax_steps: 400", 130, [1.7071e-5]),
        (
            "a.sh",
            "megatron pt --lr 1e-5 --min_lr 1e-6 --train_iters 1000 --lr_warmup_iters 40 --global_batch_size 16",
            280,
            [8.682e-6],
        ),
        ("a.sh", f"{COSINE} --decoupled-lr 6e-4 --decoupled-min-lr 4e-5", 400, [1.525e-4, 4.6e-4]),
        ("a.sh", "python a.py --train-iters 50000 --lr 0.02 --warmup-iters 1000 --lr-decay-style noam", 10000, [2e-4]),
        ("a.sh", f"# wait ... a while\n# then ... go\necho start ... now\n{COSINE}", 400, [1.525e-4]),
        ("a.sh", f"{COSINE} --lr 4e-4 --min-lr 0", 400, [3e-4]),
        ("a.sh", f'{COSINE} --wandb-exp-name "run #2" --lr 4e-4 --min-lr 0', 400, [3e-4]),
        ("a.sh", f"sed s/A/1/ template.json > ds.json\n{COSINE}", 400, [1.525e-4]),
        (
            "a.sh",
            f"{MEGATRON} --min-lr 0 --lr-decay-style WSD --lr-wsd-decay-iters 400 --lr-wsd-decay-style 1-sqrt",
            700,
            [1e-4],
        ),
        (
            "a.sh",
            'declare -A A=([lr]=2e-4 [min-lr]=1e-5 [lr-warmup-iters]=100)\nfor k in "${!A[@]}"; do X+=("--$k" ${A[$k]})'
            '; done\npython a.py --train-iters 1000 --global-batch-size 8 --lr-decay-style cosine "${X[@]}"',
            400,
            [1.525e-4],
        ),
    ],
)
def test_the_rate_that_a_launch_gives(name, text, step, rates, write):
    write("template.json", '{"train_batch_size": A}')
    assert as_json("inspect", write(name, text), "--step", step)["next_lr"] == pytest.approx(rates, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.sh", TRAINER.replace("2e-5", "${LR:-3e-4}"), "--env LR="),
        ("a.sh", f"{TRAINER} $EXTRA", "--env EXTRA="),
        ("a.sh", f"{TRAINER} $(cat absent.txt)", "absent.txt"),
        ("a.sh", f"{TRAINER} --deepspeed absent.json", "absent.json"),
        ("a.sh", f"{TRAINER} --mm_projector_lr 1e-4", "--ignore mm_projector_lr"),
        ("a.sh", f"{COSINE} --lr-decay-it 500", "--lr_decay_iters"),
        ("a.sh", f"{MEGATRON} \\ \n  --lr-decay-style cosine", "continuation is broken"),
        ("a.sh", f"{MEGATRON} \\ # why\n  --lr-decay-style cosine", "continuation is broken"),
        ("a.sh", f"{MEGATRON} \\\n  # --min-lr 0 \\\n  --lr-decay-style cosine", "continuation is broken"),
        ("a.sh", f"{MEGATRON}\n  --lr-decay-style cosine", "continuation is broken"),
        ("a.sh", f"{COSINE}\n{COSINE} --lr 1e-3", "differ in max_lr"),
        ("a.sh", f'ARGS="--lr 1e-3 --train-iters 9"\nunused() {{ {COSINE}; }}', "No command that it runs"),
        ("a.sh", "python a.py --lr 1e-5 --train_iters 1000 --global_batch_size 16", "lr_decay_style is not set"),
        ("a.yml", "learning_rate: 2e-5\nwarmup_steps: 40\nmax_steps: 400", "nothing shows that the launcher"),
        ("a.yml", "learning_rate: 2e-5\nlr_scheduler_type: linear\nnum_epochs: 5", "num_epochs is set"),
        ("a.sh", f"echo --warmup_steps 9 | xargs {TRAINER}", "xargs"),
        ("a.yml", AXOLOTL + "jagged_restart_steps: 8", "--ignore jagged_restart_steps"),
        ("a.yml", AXOLOTL + "cosine_constant_lr_ratio: 0.8", "--ignore cosine_constant_lr_ratio"),
        ("a.yml", FACTORY + "max_steps: 9\nlr_scheduler_kwargs: {min_lr:0.0001}", "colon needs a space"),
        ("a.yml", FACTORY + "max_steps: 9\nwarmup_step: 4", "meant to be warmup_steps"),
        ("a.json", ENGINE.replace("Decay", "Cosine") % '"total_num_steps": 9, "cos_min_rato": 0.1', "cos_min_rato"),
        ("a.json", ENGINE % '"total_num_steps": 9, "total_num_steps": 90', "twice"),
    ],
)
def test_what_is_not_understood_is_named(name, text, cause, write):
    message = refusal("inspect", "--config", write(name, text), "--step", 1, "--steps-per-epoch", 9)
    assert cause in message


def test_a_neox_config_from_before_its_formula_changed(write):
    keys = {"optimizer": {"params": {"lr": 6e-4}}, "min_lr": 6e-5, "warmup": 0.01, "train-iters": 10000}
    config = write("pythia.yml", json.dumps({**keys, "lr-decay-style": "cosine"}))
    assert "AnnealingLR_v1" in refusal("inspect", config, "--step", 8400)
    assert as_json("inspect", config, "--step", 8400, "--scheduler", "neox.AnnealingLR_v1")["next_lr"] == [6e-5]


def test_files_of_one_launch_that_disagree(write):
    write("configs/a.yml", "optimizer: {params: {lr: 6e-4}}\ntrain_iters: 100")
    write("configs/b.yml", "train-iters: 200")
    assert "a.yml and b.yml disagree" in refusal("inspect", "--config", "configs", "--step", 1)


def test_a_decimal_comma_is_not_two_groups():
    assert "comma" in refusal("inspect", "--scheduler", "transformers.constant", "--step", 1, "--lr", "0,001")


def test_an_engines_dump_below_megatrons(write):
    printed = {"lr": 2e-4, "min_lr": 1e-5, "train_iters": 1000, "global_batch_size": 8, "lr_decay_style": "cosine"}
    dumps = [{**printed, "lr_warmup_iters": 100}, {"train_batch_size": 8, "scheduler_name": None, "wall_clock": 0}]
    own, engines = ("".join(f"  {key} ........ {value}\n" for key, value in dump.items()) for dump in dumps)
    log = write("run.log", f"---- arguments ----\n{own}---- end of arguments ----\n{engines}")
    assert as_json("inspect", "--config", log, "--step", 400)["next_lr"] == pytest.approx([1.525e-4])


@pytest.mark.parametrize("suffix", ["json", "yaml"])
def test_a_config_with_too_many_values(suffix, write):
    config = write(f"big.{suffix}", json.dumps({"learning_rate": 1e-3, "data": [1] * 1_000_000}))
    assert "200,000 values" in refusal("inspect", "--config", config, "--step", 1)


def test_a_long_script(write):
    steps = "N=0\n" + "N=$((N + 1))\n" * 20_000
    assert lrshim.read(None, config=write("a.sh", f"{steps}{COSINE} --train-iters $N"), step=1).until == 20_000


def test_deepspeed_json_with_comments_and_trailing_commas(tmp_path):
    config = changed("deepspeed.json", tmp_path, '"linear"}', '"linear",}, // see https://example.com')
    assert lrshim.read(None, config=config, step=3) == lrshim.read(None, config=DATA / "configs/deepspeed.json", step=3)

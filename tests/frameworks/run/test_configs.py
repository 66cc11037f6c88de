"""Config files and launch scripts, which are parsed and never run."""

import pytest

import lrshim
from support.launches import PLAIN, changed
from support.runs import Run, stock
from support.schedules import DATA, MEGATRON, assert_same_rates, lengths, megatron_settings, rates_of

WSD = megatron_settings(
    min_lr=1e-4,
    lr_warmup_steps=32,
    lr_decay_steps=320,
    lr_decay_style="WSD",
    wsd_decay_steps=80,
    lr_wsd_decay_style="minus_sqrt",
)
DESCRIBED = {
    "megatron.sh": (MEGATRON, WSD),
    "megatron_arguments.txt": (MEGATRON, WSD),
    "cpm.sh": ("cpm.WarmupStableDrop", {"start_lr": 1e-3, "warmup_iter": 4, "end_iter": 40, "drop_iter": 10}),
    "deepspeed.json": (
        "deepspeed.WarmupCosineLR",
        {"total_num_steps": 40, "warmup_num_steps": 4, "cos_min_ratio": 0.1, "warmup_type": "linear"},
    ),
    "neox.yml": (
        "neox.AnnealingLR",
        {
            "start_lr": 1e-3,
            "warmup_iter": 4,
            "total_iters": 40,
            "decay_style": "cosine",
            "last_iter": 0,
            "min_lr": 1e-4,
        },
    ),
    "llm_studio.yaml": ("llm_studio.get_cosine_schedule_with_warmup", lengths(4, 40, min_learning_rate_ratio=0.1)),
}
SAVED_AS = {
    "plain": str.encode,
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
}


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("name", DESCRIBED)
def test_a_config_describes_the_run_with_or_without_a_state(name, saved_as, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_bytes(SAVED_AS[saved_as]((DATA / "configs" / name).read_text()))
    run, facts = Run(*DESCRIBED[name], stock).after(2), {"config": name, "steps_per_epoch": 20}
    states = [lrshim.read(None, step=2, **facts), lrshim.read(dict(run.scheduler.state_dict()), **facts)]
    expected = run.take(50)
    for state in states:
        assert state.scheduler == run.name
        assert_same_rates(rates_of(state, 50, groups=2), expected)
    assert not (tmp_path / "ran-the-script").exists()


@pytest.mark.parametrize(
    "script",
    [
        "M=1\n" + PLAIN.replace("1e-3", '"${M}"e-3'),
        f": <<'OLD'\n--lr-decay-iters 600\nOLD\n{PLAIN}",
        f'if [ "$RANK" = 0 ]; then\n  {PLAIN}\nfi',
        f'cd /data && {PLAIN} --data-path $DATA_ARG "$@"',
    ],
)
def test_shell_that_changes_nothing(script, tmp_path):
    (tmp_path / "run.sh").write_text(script)
    expected = Run(MEGATRON, megatron_settings(lr_warmup_steps=0), stock).take(1000)[500:]
    assert_same_rates(rates_of(lrshim.read(None, config=tmp_path / "run.sh", step=500), 500, groups=2), expected)


def test_a_config_that_contradicts_the_state_shows_both(tmp_path):
    state = Run(MEGATRON, WSD, stock).after(5).scheduler.state_dict()
    with pytest.raises(lrshim.LrshimError, match=r"max_lr in megatron.sh is 0.002, but .* has 0.001"):
        lrshim.read(state, config=changed("megatron.sh", tmp_path, "1e-3", "2e-3"))


def test_llm_studio_steps_on_every_batch(tmp_path):
    config = changed("llm_studio.yaml", tmp_path, "accumulation: 1", "accumulation: 2")
    with pytest.raises(lrshim.MissingFactError, match="--steps-per-epoch"):
        lrshim.read(None, config=config, step=3)
    state = lrshim.read(None, config=config, step=3, steps_per_epoch=20)
    assert_same_rates(rates_of(state, 20, groups=2), Run(*DESCRIBED["llm_studio.yaml"], stock, ticks=2).take(23)[3:])

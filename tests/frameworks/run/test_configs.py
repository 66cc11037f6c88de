"""Config files and launch scripts, which are parsed and never run."""

import pytest

import lrshim
from support.runs import DATA, MEGATRON, Run, assert_same_rates, lengths, megatron_settings, rates_of, stock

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


def changed(name, folder, old, new):
    text = (DATA / "configs" / name).read_text()
    assert old in text
    (folder / name).write_text(text.replace(old, new))
    return folder / name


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
    ("old", "new"),
    [
        ("export PEAK=1e-3", ""),
        ("export PEAK=1e-3", "PEAK=${1:-1e-3}"),
        ("export PEAK=1e-3", "PEAK=$(cat peak)"),
        ("export PEAK=1e-3", 'PEAK=1e-3\nif [ -n "$BIG" ]; then PEAK=5e-4; fi'),
    ],
)
def test_a_value_that_only_running_would_tell_is_a_missing_fact(old, new, tmp_path):
    script = changed("megatron.sh", tmp_path, old, new)
    with pytest.raises(lrshim.MissingFactError, match=r"lr is left as.*--set max_lr="):
        lrshim.read(None, config=script, step=2)
    assert lrshim.read(None, config=script, step=10, settings={"max_lr": 7e-4}).lr(10) == 7e-4


@pytest.mark.parametrize(
    ("name", "old", "new", "fact"),
    [
        ("megatron.sh", "=1.0e-4", " $FLOOR", "min_lr"),
        ("deepspeed.json", '"warmup_num_steps": 4', '"warmup_num_steps": "auto"', "warmup_num_steps"),
        ("neox.yml", "0.0001", "${FLOOR}", "min_lr"),
        ("neox.yml", "0.0001", "!!python/object/apply:os.getpid []", "min_lr"),
    ],
)
def test_no_default_stands_in_for_a_value_that_cannot_be_read(name, old, new, fact, tmp_path):
    with pytest.raises(lrshim.LrshimError, match=fact):
        lrshim.read(None, config=changed(name, tmp_path, old, new), step=2)


PLAIN = "python train.py --lr 1e-3 --train-iters 1000 --global-batch-size 8 --lr-decay-style cosine"


@pytest.mark.parametrize(
    ("script", "asked"),
    [
        (f'if [ -n "$A" ]; then X="--lr-decay-iters 600"; fi\n{PLAIN} $X', "--env X=VALUE --env A="),
        (f'[ -n "$A" ] && X="--lr-decay-iters 600"\n{PLAIN} $X', "--env A="),
        (f"source more.sh\n{PLAIN} $LR_ARGS", r"may be in \$LR_ARGS"),
        (f'{PLAIN} "${{SCHED[@]}}"', "may be in"),
        (f"{PLAIN} --lr-decay-tokens 5000000 --seq-length 1024", "num_tokens"),
        (f"{PLAIN} --warmup 0.1", "AnnealingLR_v1"),
    ],
)
def test_a_script_whose_flags_are_not_all_certain(script, asked, tmp_path):
    (tmp_path / "run.sh").write_text(script)
    with pytest.raises(lrshim.MissingFactError, match=asked):
        lrshim.read(None, config=tmp_path / "run.sh", step=500)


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


def test_deepspeed_json_with_comments_and_trailing_commas(tmp_path):
    config = changed("deepspeed.json", tmp_path, '"linear"}', '"linear",}, // see https://example.com')
    assert lrshim.read(None, config=config, step=3) == lrshim.read(None, config=DATA / "configs/deepspeed.json", step=3)


def test_llm_studio_steps_on_every_batch(tmp_path):
    config = changed("llm_studio.yaml", tmp_path, "accumulation: 1", "accumulation: 2")
    with pytest.raises(lrshim.MissingFactError, match="--steps-per-epoch"):
        lrshim.read(None, config=config, step=3)
    state = lrshim.read(None, config=config, step=3, steps_per_epoch=20)
    assert_same_rates(rates_of(state, 20, groups=2), Run(*DESCRIBED["llm_studio.yaml"], stock, ticks=2).take(23)[3:])


BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "cause"),
    [("name: x", "no learning-rate settings"), ("a: [", "valid YAML"), (BOMB, "expands"), ("[" * 5000, "valid YAML")],
    ids=range(4),
)
def test_a_config_that_cannot_be_used(text, cause, tmp_path):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(lrshim.CheckpointError, match=f"run.yaml.*{cause}"):
        lrshim.read(None, config=tmp_path / "run.yaml", step=1)

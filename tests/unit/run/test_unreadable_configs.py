"""A config or script that leaves a setting uncertain is refused, and no default stands in."""

import pytest

import lrshim
from support.launches import PLAIN, changed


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

"""Random launch scripts give the learning rates that Megatron's scheduler gives for the words from real bash."""

import argparse

import lrshim
from support import scripts
from support.runs import Run, stock
from support.schedules import MEGATRON, assert_same_rates, megatron_settings, rates_of
from support.scripts import COUNT


def megatron_rates(words):
    parser = argparse.ArgumentParser()
    for flag, default in {"lr": 0.0, "min-lr": 0.0, "lr-decay-style": "linear"}.items():
        parser.add_argument(f"--{flag}", type=type(default), default=default)
    for flag in ("lr-warmup-iters", "train-iters", "lr-decay-iters", "global-batch-size"):
        parser.add_argument(f"--{flag}", type=int, default=0)
    args = parser.parse_known_args(words)[0]
    settings = megatron_settings(
        max_lr=args.lr,
        min_lr=args.min_lr,
        lr_decay_style=args.lr_decay_style,
        lr_warmup_steps=args.lr_warmup_iters * args.global_batch_size,
        lr_decay_steps=(args.lr_decay_iters or args.train_iters) * args.global_batch_size,
    )
    return Run(MEGATRON, settings, stock, [1e-3], batch=args.global_batch_size).take(150), args


def test_random_scripts_are_read_rightly_or_asked_about(tmp_path):
    asked = 0
    for seed in range(COUNT):
        (folder := tmp_path / str(seed)).mkdir()
        script, environment = scripts.written(seed, folder)
        try:
            state = lrshim.read(None, config=script, step=0)
        except lrshim.MissingFactError as error:
            asked += 1
            assert "--env" in str(error), f"{error}\n{script.read_text()}"
            state = lrshim.read(None, config=script, step=0, env=environment)
        expected, args = megatron_rates(scripts.words_from_bash(script, environment))
        assert state.until in (args.train_iters, None)  # no rate depends on it beside --lr-decay-iters
        assert_same_rates(rates_of(state, 150), expected)
    assert 0 < asked <= COUNT / 5

"""What each release's load does to the optimizer's groups and the scheduler's counter."""

from __future__ import annotations

from dataclasses import replace

from lrshim.errors import Problem
from lrshim.frameworks.megatron import groups, history
from lrshim.frameworks.megatron.facts import MegatronFacts
from lrshim.frameworks.megatron.groups import BOUNDS, bounds
from lrshim.launch.load_rules import Loaded, LoadRules, Relaunch
from lrshim.schedule.values import DECOUPLED
from lrshim.scheduler import Settings, Setup
from lrshim.scheduler.releases import Release

_REWRITE = "To change the learning rate, run `lrshim replan CHECKPOINT --end N --peak RATE --rewarm M -o OUT`."


class _MegatronLoad(LoadRules):
    compares_defaults = keeps_saved_groups = True
    initial_lr_setting = "init_lr"

    def load(self, setup: Setup, relaunch: Relaunch) -> Loaded:
        settings, release = setup.settings, setup.release
        assert release
        lacks_its_cool_down = settings["lr_decay_style"] == "WSD" and settings["wsd_decay_steps"] is None
        if lacks_its_cool_down and setup.counter <= settings["lr_decay_steps"]:
            cause = "The saved style is WSD, whose cool-down is not saved, and the launch does not give it."
            return Loaded(None, [Problem("load-fails", cause, "Add --lr-wsd-decay-iters or --lr-wsd-decay-samples.")])
        result = Loaded(setup)
        if relaunch.saved.scheduler.groups and any("max_lr" in g and not g.get(DECOUPLED) for g in setup.groups):
            result = _with_saved_groups(setup, relaunch, release)
        if result.setup and relaunch.config.resume.policy.value == "launch" and release >= history.OVERRIDE_RESETS:
            return _overridden(result.setup, relaunch)
        return result


RULES = _MegatronLoad()


def _with_saved_groups(new: Setup, relaunch: Relaunch, release: Release) -> Loaded:
    # The distributed optimizer looks each group up. The others need as many groups as were saved, and no two alike.
    is_lenient = relaunch.saved.config.own(MegatronFacts).uses_distributed_optimizer.value
    launch = relaunch.config
    main = bounds({}, relaunch.settings)
    embeddings = bounds(launch.embedding_lr.value, relaunch.settings) if launch.embedding_lr.value else None
    if confused := groups.confusion(new.groups, release):
        return Loaded(new if is_lenient else None, [confused])
    has_embedding_group = bool(groups.decoupled_bounds(new))
    if bool(embeddings) != has_embedding_group and not is_lenient:
        how = "with" if has_embedding_group else "without"
        cause = f"The checkpoint was saved {how} --decoupled-lr, so its groups do not load."
        return _fails(cause, "Launch with the flags of `lrshim convert --to megatron`.")
    mismatch = _unmatched_bounds(new, main, embeddings)
    if release < history.MATCHES_BOUNDS or launch.own(MegatronFacts).uses_fsdp.value:
        is_ignored = mismatch and launch.resume.policy.value == "launch" and release < history.OVERRIDE_RESETS
        cause = f"{mismatch} Those outrank the override flag, so the launch's are ignored."
        return Loaded(new, [Problem("group-bounds", cause, _REWRITE)] if is_ignored else [])
    if mismatch:
        cause = f"{mismatch} Megatron finds each group by its bounds, so the load fails, whatever the policy flag."
        return _fails(cause, f"Launch with the saved values. {_REWRITE}")
    if embeddings == main and not is_lenient:
        cause = "--decoupled-lr equals --lr, so Megatron takes the two groups for one and the load fails."
        return _fails(cause, "`lrshim convert --to megatron --into` this checkpoint sets them a hair apart.")
    found = [_bounded(group, embeddings or main) if group.get(DECOUPLED) else group for group in new.groups]
    return Loaded(replace(new, groups=found))


def _unmatched_bounds(new: Setup, main: tuple[float, float], embeddings: tuple[float, float] | None) -> str:
    """Describe each pair of the launch's bounds that no saved group has. Return "" if all of them are saved."""
    saved = [bounds(group, new.settings) for group in new.groups if not group.get(DECOUPLED)]
    saved_embeddings, sentences = groups.decoupled_bounds(new), []
    if main not in saved:
        sentences.append(f"--lr and --min-lr are {main}, but the saved groups hold {saved[0]}.")
    if embeddings and embeddings not in (saved_embeddings, *saved):
        sentences.append(
            f"--decoupled-lr and --decoupled-min-lr are {embeddings}, but the saved group holds {saved_embeddings}."
        )
    return " ".join(sentences)


def _overridden(new: Setup, relaunch: Relaunch) -> Loaded:
    own, notes = bounds({}, new.settings), []
    # Bridge restores the bounds that it built. Megatron means to, but gives every group the main ones.
    is_bridge = relaunch.config.own(MegatronFacts).is_bridge.value
    if not is_bridge and any(bounds(group, new.settings) != own for group in new.groups):
        new = replace(new, groups=[_bounded(group, own) for group in new.groups])
        notes.append("The override flag gives every group --lr and --min-lr, the embeddings' too.")
    consumed = relaunch.saved.progress.samples
    if consumed is not None and consumed != new.counter:
        notes.append(f"The override flag moves the scheduler from sample {new.counter} to {consumed}.")
        new = replace(new, counter=consumed)
    return Loaded(new, [], notes)


def _bounded(group: Settings, pair: tuple[float, float]) -> Settings:
    return {**group, **dict(zip(BOUNDS, pair, strict=True))}


def _fails(cause: str, fix: str) -> Loaded:
    return Loaded(None, [Problem("group-bounds", cause, fix)])

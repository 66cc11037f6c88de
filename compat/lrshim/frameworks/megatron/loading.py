"""What each release's load does to the optimizer's groups and the scheduler's counter."""

from __future__ import annotations

from dataclasses import replace

from lrshim.frameworks.megatron import groups, history
from lrshim.frameworks.megatron.groups import BOUNDS, bounds
from lrshim.schedule.values import DECOUPLED
from lrshim.scheduler import Settings, Setup
from lrshim.scheduler.launcher import Finding, Loaded, Relaunch
from lrshim.scheduler.releases import Release

_REWRITE = "To change the rate, run `lrshim replan CHECKPOINT --end N --peak RATE --rewarm N -o OUT`."


def loaded(new: Setup, relaunch: Relaunch) -> Loaded:
    """`new` has the saved groups, and the settings that the launch's policy leaves the scheduler with."""
    s, release = new.settings, new.release
    assert release
    if s["lr_decay_style"] == "WSD" and s["wsd_decay_steps"] is None and new.counter <= s["lr_decay_steps"]:
        cause = "The saved style is WSD, whose cool-down is not saved, and the launch does not give it."
        return Loaded(None, [Finding("load-fails", cause, "Add --lr-wsd-decay-iters or --lr-wsd-decay-samples.")])
    has_bounds = relaunch.has_groups and any("max_lr" in g and not g.get(DECOUPLED) for g in new.groups)
    result = _with_saved_groups(new, relaunch, release) if has_bounds else Loaded(new)
    if result.setup and relaunch.facts.get("policy") == "launch" and release >= history.OVERRIDE_RESETS:
        return _overridden(result.setup, relaunch)
    return result


def _with_saved_groups(new: Setup, relaunch: Relaunch, release: Release) -> Loaded:
    # The distributed optimizer looks each group up. The others need as many as were saved, and no two alike.
    lenient, launch = relaunch.saved_facts.get("distributed_optimizer"), relaunch.facts
    own, held = bounds({}, relaunch.settings), groups.decoupled_bounds(new)
    wanted = bounds(launch["decoupled"], relaunch.settings) if "decoupled" in launch else None
    if confused := groups.confusion(new.groups, release):
        return Loaded(new if lenient else None, [confused])
    if bool(wanted) != bool(held) and not lenient:
        cause = f"The checkpoint was saved {'with' if held else 'without'} --decoupled-lr, so its groups do not load."
        return _fails(cause, "Launch with the flags of `lrshim convert --to megatron`.")

    main = [bounds(group, new.settings) for group in new.groups if not group.get(DECOUPLED)]
    absent = [] if own in main else [f"--lr and --min-lr are {own}, but the saved groups hold {main[0]}."]
    if wanted and wanted not in (held, *main):
        absent.append(f"--decoupled-lr and --decoupled-min-lr are {wanted}, but the saved group holds {held}.")
    mismatch = " ".join(absent)
    if release < history.MATCHES_BOUNDS or launch.get("megatron_fsdp"):
        ignored = absent and launch.get("policy") == "launch" and release < history.OVERRIDE_RESETS
        cause = f"{mismatch} Those outrank the override flag, so the launch's are ignored."
        return Loaded(new, [Finding("group-bounds", cause, _REWRITE)] if ignored else [])
    if absent:
        cause = f"{mismatch} Megatron finds each group by its bounds, so the load fails, whatever the policy flag."
        return _fails(cause, f"Launch with the saved values. {_REWRITE}")
    if wanted == own and not lenient:
        cause = "--decoupled-lr equals --lr, so Megatron takes the two groups for one and the load fails."
        return _fails(cause, "`lrshim convert --to megatron --into` this checkpoint sets them a hair apart.")
    found = [_bounded(group, wanted or own) if group.get(DECOUPLED) else group for group in new.groups]
    return Loaded(replace(new, groups=found))


def _overridden(new: Setup, relaunch: Relaunch) -> Loaded:
    own, notes = bounds({}, new.settings), []
    # Bridge restores the bounds that it built. Megatron means to, but gives every group the main ones.
    if not relaunch.facts.get("bridge") and any(bounds(group, new.settings) != own for group in new.groups):
        new = replace(new, groups=[_bounded(group, own) for group in new.groups])
        notes.append("The override flag gives every group --lr and --min-lr, the embeddings' too.")
    if relaunch.consumed is not None and relaunch.consumed != new.counter:
        notes.append(f"The override flag moves the scheduler from sample {new.counter} to {relaunch.consumed}.")
        new = replace(new, counter=relaunch.consumed)
    return Loaded(new, [], notes)


def _bounded(group: Settings, pair: tuple[float, float]) -> Settings:
    return {**group, **dict(zip(BOUNDS, pair, strict=True))}


def _fails(cause: str, fix: str) -> Loaded:
    return Loaded(None, [Finding("group-bounds", cause, fix)])

"""Real runs in torchtitan and in OLMo-core."""

import os
import sys
from pathlib import Path

from support import loops
from support.moves import AT, Saved

#: scripts/test installs each release in a folder of its own here.
RELEASES = Path(os.environ.get("LRSHIM_TRAINERS", Path(sys.prefix, "trainers")))
LATEST_TITAN = "0.4.0"


def _launch(loop, release, request):
    assert (RELEASES / release).is_dir(), f"{release} is not installed: run scripts/test"
    return loops._launch(loop, str(RELEASES / release), {"ranks": 1, **request})


def titan(release=LATEST_TITAN, **request):
    return _launch("titan" if release == LATEST_TITAN else "old_titan", f"torchtitan-{release}", request)


def saved_by_titan(release=LATEST_TITAN, at=AT, **options):
    """The job's config is `job.json` in `weights`, which is the run's dump folder."""
    folder, run = loops.once(lambda to: titan(release, save=to, save_at=at, **options), "titan", release, at, options)
    return Saved(folder / f"checkpoint/step-{at}", folder, run)


def resume_in_titan(folder, start=AT, **options):
    """With nothing of the model, the optimizer or the schedule but the recipe in the output."""
    return titan(recipe=folder, start=start, **options)


def olmo(**request):
    return _launch("olmo", "olmo-core-3.0.0", request)

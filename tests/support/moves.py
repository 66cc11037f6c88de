"""Real runs of one job in each framework's loop, and moves between them."""

from dataclasses import dataclass
from pathlib import Path

from support import loops
from support.commands import as_json
from support.loops import Trained
from support.schedules import assert_same_rates

#: The update at which each run saves, of 14.
AT = 6


@dataclass(frozen=True)
class Saved:
    """No test may change its folders."""

    folder: Path
    #: The same weights, as `save_pretrained` writes them.
    weights: Path
    unbroken: Trained

    @property
    def facts(self):
        """The flags that say what its checkpoint leaves out."""
        if (self.folder / "model.pt").exists():
            return ["--scheduler", "bmtrain.Cosine"]
        is_plain = any(self.folder.glob("trainer_state.json")) or any(self.folder.glob("latest*"))
        return [] if is_plain else ["--scheduler", "transformers.cosine", *_lengths(self)]

    def convert(self, to, into, out, *flags):
        facts = [] if "--scheduler" in flags else self.facts
        return as_json("convert", self.folder, "--to", to, "--into", into, "-o", out, *facts, *flags)

    def gap(self, resumed):
        """The largest difference from the unbroken run's loss."""
        rest = self.unbroken.of("loss", AT)
        assert len(resumed) >= len(rest) == 8
        return max(abs(ours - theirs) for ours, theirs in zip(resumed.of("loss"), rest, strict=False))

    def assert_goes_on(self, resumed):
        assert_same_rates([row[:1] for row in resumed.rates()], [row[:1] for row in self.unbroken.rates(AT)])
        assert self.gap(resumed) < 1e-5


def _lengths(source):
    ticks = len(list(source.folder.glob("random_states_*"))) or 1
    return ["--set", f"num_warmup_steps={3 * ticks}", "--set", f"num_training_steps={14 * ticks}"]


def saved(loop, ranks=1, **options):
    folder, run = loops.once(
        lambda to: loops.whole_run(loop, ranks, save=to, save_at=AT, **options), loop, ranks, options
    )
    if loop == "trainer":
        return Saved(folder / f"checkpoint-{AT}", folder / f"checkpoint-{AT}", run)
    return Saved(folder, Path(f"{folder}.weights"), run)


def resumed(loop, out, conversion, ranks=1, **options):
    """With nothing but what the conversion printed."""
    if loop in ("trainer", "engine"):
        return loops.whole_run(loop, ranks, load=out, **{"launch": conversion["launch"], **options})
    built = {"scheduler": conversion["scheduler"], "settings": conversion["settings"]}
    return loops.whole_run(loop, ranks, load=out, start=AT, **built, **options)

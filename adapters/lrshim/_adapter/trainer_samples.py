"""Puts a run's remaining samples in the place of Trainer's own data loader."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, repeat
from typing import Any

from torch.utils.data import DataLoader
from transformers import TrainerCallback

import lrshim
from lrshim.errors import SettingsError
from lrshim.frameworks.transformers import records
from lrshim.samples.batches import ALL_RANKS
from lrshim.samples.remaining import RemainingSamples

_KEPT = ("collate_fn", "num_workers", "pin_memory", "worker_init_fn", "prefetch_factor", "persistent_workers")


def use_samples(trainer: Any, source: Any, **facts: Any) -> None:
    """Make Trainer draw the samples that the source's unbroken run would have. Call this before `trainer.train`.

    `source` is the converted checkpoint, and stays that after a requeue. `facts` are those of `lrshim.read`.
    """
    samples = lrshim.remaining_samples(source, len(trainer.train_dataset), **facts)
    own_loader = trainer.get_train_dataloader
    trainer.get_train_dataloader = lambda: _loader(trainer, own_loader(), samples)
    trainer.add_callback(_SamplesCallback(samples))


def _loader(trainer: Any, own: Any, samples: RemainingSamples) -> Any:
    """`own` is Trainer's prepared loader, which has its collator and knows the data-parallel ranks."""
    args, ranks = trainer.args, getattr(own.batch_sampler, "num_processes", 1)
    batch_size = ranks * args.train_batch_size * args.gradient_accumulation_steps
    if args.ignore_data_skip or trainer.accelerator.split_batches or trainer.accelerator.dispatch_batches:
        raise SettingsError("ignore_data_skip, split_batches or dispatch_batches is set.", "Unset it for use_samples.")
    if batch_size != samples.batch_size:
        raise SettingsError(
            f"Trainer's global batch is {batch_size} samples, and the run's is {samples.batch_size}.",
            "Change the accumulation, or convert the run with --to-batch-size.",
        )
    batches = samples.batch_sampler(args.train_batch_size, ranks=ranks, rank=ALL_RANKS, step=samples.first_step)
    # With the number of tokens in the whole step, Trainer weights uneven micro-batches rightly by itself.
    batches.warns_of_uneven_steps = not (trainer.model_accepts_loss_kwargs or trainer.compute_loss_func)
    whole_run = _FromStepZero(samples.first_step * ranks * batches.accumulation, batches)
    options = {name: getattr(own, name) for name in _KEPT}
    return trainer.accelerator.prepare(DataLoader(own.dataset, batch_sampler=whole_run, **options))


class _FromStepZero:
    """The whole run as one epoch. A resume skips as many batches as are done, so those only stand in for the past."""

    def __init__(self, done: int, batches: Any) -> None:
        self._done, self._batches = done, batches

    def __iter__(self) -> Iterator[list[int]]:
        return chain(repeat([0], self._done), self._batches)

    def __len__(self) -> int:
        return self._done + len(self._batches)


class _SamplesCallback(TrainerCallback):  # type: ignore[misc]
    def __init__(self, samples: RemainingSamples) -> None:
        self._samples = samples

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        first, until = self._samples.first_step, self._samples.until
        if state.global_step < first:
            cause = f"Trainer starts at step {state.global_step}, and the run's samples start at step {first}."
            raise SettingsError(cause, "Give resume_from_checkpoint the converted checkpoint, or a later one.")
        if state.max_steps > until:
            cause = f"Trainer goes on to step {state.max_steps}, and the run's samples end at step {until}."
            raise SettingsError(cause, f"Set max_steps to {until}, or give use_samples a later `until`.")

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Record the order in each checkpoint, since the arguments there describe a loader that is not used."""
        order = self._samples.order
        state.stateful_callbacks.update(records.of_samples(order.after(state.global_step - order.first_step)))

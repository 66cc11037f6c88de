"""Reads a Trainer checkpoint: plain, with DeepSpeed or FSDP, or nothing but weights or a trainer_state.json."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lrshim.checkpoint import assembly, contents
from lrshim.checkpoint.reader import CheckpointReader, Loop, no_scheduler
from lrshim.errors import Problem, about
from lrshim.formats import files
from lrshim.formats.scalars import as_count
from lrshim.formats.torchfile.file import TorchFile
from lrshim.formats.torchfile.nodes import at, view
from lrshim.frameworks.deepspeed.reader import DeepSpeedReader
from lrshim.frameworks.torch.file_names import FULL_OPTIMIZER, SHARDED_OPTIMIZER
from lrshim.frameworks.transformers import records, run_settings, sample_order, saved_config
from lrshim.frameworks.transformers.arguments import ADAM_ARGUMENTS
from lrshim.frameworks.transformers.facts import TrainerFacts
from lrshim.frameworks.transformers.file_names import ADAPTER_CONFIG, ARGUMENTS, MODEL_CONFIG, SCHEDULER, STATE
from lrshim.optimizer.state import OptimizerState
from lrshim.run import launch_record, metadata
from lrshim.run.config import TrainingConfig
from lrshim.run.facts import Fact, fact_if
from lrshim.run.overrides import Overrides
from lrshim.run.sample_order import SampleOrder, UnknownOrder
from lrshim.run.saved_run import SavedRun
from lrshim.schedule.state import State

#: DeepSpeed's scheduler for each lr_scheduler_type that has one with the same shape.
SAME_IN_DEEPSPEED = {"linear": "WarmupDecayLR", "cosine": "WarmupCosineLR", "constant_with_warmup": "WarmupLR"}
_OPTIMIZER = "optimizer.pt"


@dataclass(frozen=True, eq=False, repr=False)
class TrainerReader(CheckpointReader):
    trainer_state: Mapping[str, Any]
    arguments: Mapping[str, Any]
    #: The saved lr_scheduler_type as the pickle has it, which names its enum class.
    pickled_scheduler_type: Any = None
    engine: DeepSpeedReader | None = None
    #: True if the folder has optimizer files outside an engine's checkpoint.
    has_optimizer: bool = False

    loop = Loop(
        "Trainer",
        has_launcher=True,
        carrier_pattern=r"\bCarryCallback\(",
        carrier_name="lrshim.trainer.CarryCallback() among Trainer's callbacks",
        averages_over_tokens=True,
        samples_call="lrshim.trainer.use_samples",
    )

    @classmethod
    def open_folder(cls, folder: Path, overrides: Overrides) -> CheckpointReader | None:
        is_whole = files.is_there(folder / SCHEDULER) and any(
            files.is_there(folder / name) for name in (ARGUMENTS, STATE)
        )
        # A finished run leaves a trainer_state.json beside its checkpoints, which hold more.
        if is_whole or (files.is_there(folder / STATE) and not any(folder.glob("checkpoint-[0-9]*/"))):
            return cls.read_any_folder(folder, overrides)
        return None

    @classmethod
    def open_file(cls, path: Path, choice: str, overrides: Overrides) -> CheckpointReader | None:
        if choice or path.is_dir() or not (path.name == STATE or files.is_json(path)):
            return None
        state = files.read_json(path)
        if path.name != STATE and "log_history" not in state:
            return None
        return cls(path, _with_the_loop(SavedRun(str(path)), state, {}, None), state, {})

    @classmethod
    def read_any_folder(cls, folder: Path, overrides: Overrides) -> TrainerReader:
        """Read whichever of Trainer's files a folder has."""
        engine = DeepSpeedReader.open_folder(folder, overrides)
        optimizer_paths = [] if engine else _optimizer_paths(folder)
        saved = _read_training_state(folder, optimizer_paths, engine)
        file = TorchFile(folder / ARGUMENTS) if files.is_there(folder / ARGUMENTS) else None
        state = _json_or_nothing(folder / STATE)
        with about(folder / ARGUMENTS):
            arguments = file.plain(view(file.root)) if file else {}
            saved = _with_the_loop(saved, state, arguments, engine)
        scheduler_type = view(file.root).get("lr_scheduler_type") if file else None
        reader = cls(folder, saved, state, arguments, scheduler_type, engine, bool(optimizer_paths))
        problems = (*(engine.saved.problems if engine else ()), *reader._problems())
        return replace(reader, saved=saved._replace(config=reader._with_run_settings(), problems=problems))

    def _with_run_settings(self) -> TrainingConfig:
        adapter = _json_or_nothing(self.root / ADAPTER_CONFIG)
        config = self.saved.config.completed_by(
            run_settings.read_saved(self.arguments, self.trainer_state, adapter, ARGUMENTS)
        )
        # The arguments of a converted checkpoint can be those of the target's old launch.
        batch_size = as_count(self.record and self.record.requires.batch_size)
        return replace(config, batch_size=Fact(batch_size, launch_record.NAME)) if batch_size else config

    @property
    def layout(self) -> str:
        if self.engine:
            return "deepspeed"
        return "fsdp" if self.has_optimizer and not files.is_there(self.root / _OPTIMIZER) else ""

    @property
    def loop_state(self) -> Mapping[str, Any]:
        return self.trainer_state

    def training_files(self) -> list[Path]:
        return [self.root / "scaler.pt", *(self.engine.training_files() if self.engine else ())]

    def sample_order(self) -> SampleOrder | UnknownOrder | dict[str, Any]:
        followed = records.sample_order(self.trainer_state.get("stateful_callbacks"))
        if followed and followed.first_step == self.saved.progress.iteration:
            return followed
        own = self.saved.config.own(TrainerFacts)
        if sample_order.is_streamed(self.trainer_state):
            return UnknownOrder("The run streams its data.")
        if self.record or not (own.batching.value and own.devices_in_a_batch.value):
            return {}  # the arguments of a converted checkpoint can be those of the target's old launch
        ranks = own.devices_in_a_batch.value // (own.devices.value or 1)
        if own.splits_batches.value:
            ranks = self.saved.config.ranks.value or 1
        facts = sample_order.of_arguments(self.arguments, ranks, own.batching.value)
        if isinstance(facts, dict) and own.epoch.value:
            facts["steps_per_epoch"] = own.epoch.value.updates
        return facts

    def random_state_files(self) -> list[Path]:
        return sorted(self.root.glob("rng_state*.pth"))

    def loop_files(self) -> list[Path]:
        return [self.root / STATE, self.root / ARGUMENTS, *self.random_state_files()]

    def loaded_files(self) -> list[Path]:
        if not self.root.is_dir():
            return []
        needed, weights = [self.root / STATE], list(super().loaded_files())
        if not (weights or self.engine):  # an engine has the weights in its own files
            has_an_adapter = files.is_there(self.root / ADAPTER_CONFIG)
            needed.append(self.root / ("adapter_model.safetensors" if has_an_adapter else "model.safetensors"))
        random = self.random_state_files()
        if any(path.name != "rng_state.pth" for path in random) and not self.record:
            ranks = min(self.config.ranks.value or 0, 1 << 16)
            random += [self.root / f"rng_state_{rank}.pth" for rank in range(ranks)]
        optional = filter(files.is_there, (self.root / name for name in (MODEL_CONFIG, "scaler.pt")))
        return [*needed, *weights, *optional, *random, *(self.engine.loaded_files() if self.engine else ())]

    def framework_built(self, optimizer: OptimizerState) -> bool:
        """Trainer can be handed an optimizer. Its own has at most two groups, with the settings of its arguments."""
        from lrshim.optimizer.kinds import ADAM_KIND, Hyperparameters

        if self.engine and self.engine.engine_config.get("optimizer"):
            return True
        if len(optimizer.groups) > 2 or self.saved.config.likely_scheduler.is_set:
            return False
        if not self.arguments:
            return len(optimizer.groups) == 2
        if optimizer.kind is not ADAM_KIND:
            is_stated = optimizer.kind.name.lower() in str(self.arguments.get("optim"))
            decays = [group.hyperparameters.weight_decay for group in optimizer.groups]
            return is_stated and decays == [self.arguments.get("weight_decay"), 0.0]
        stated = Hyperparameters(**{name: self.arguments.get(key, 0.0) for name, key in ADAM_ARGUMENTS.items()})
        expected = [stated, stated._replace(weight_decay=0.0)]
        if self.engine:  # the engine drops an empty group
            expected = expected[: len(optimizer.groups)]
        return [group.hyperparameters for group in optimizer.groups] == expected and self._has_the_stated_kernel()

    def _has_the_stated_kernel(self) -> bool:
        if self.engine or not str(self.arguments.get("optim")).startswith("adamw_torch"):
            return True
        place = self.saved.scheduler.groups_at[0][0].place
        is_fused = not place.path.is_dir() and view(at(TorchFile(place.path).root, place.keys)).get("fused") is True
        return place.path.is_dir() or is_fused == (self.arguments["optim"] == "adamw_torch_fused")

    @property
    def _callback_record(self) -> Mapping[str, Any]:
        """What lrshim's CarryCallback keeps in trainer_state.json."""
        return records.carried(self.trainer_state.get("stateful_callbacks"))

    def _problems(self) -> Iterator[Problem]:
        if not (self.engine or self._callback_record or (self.has_optimizer and self.saved.scheduler.state)):
            absent = SCHEDULER if self.has_optimizer else "optimizer file"
            cause = f"There is no {absent}, so Trainer skips the scheduler in silence and the warm-up restarts."
            fix = (
                "Resume from a whole checkpoint. If there is none, run `lrshim convert CHECKPOINT --to transformers -o "
                "OUT`, and resume from OUT."
            )
            yield Problem("scheduler-skipped", cause, fix)
        elif not (self._callback_record or self.saved.scheduler.state):
            cause = f"DeepSpeed saved no scheduler, nor is there a {SCHEDULER}: the warm-up restarts or the load fails."
            fix = "Run `lrshim convert CHECKPOINT --to transformers --into CHECKPOINT -o OUT`, which writes one."
            yield Problem("scheduler-skipped", cause, fix)
        followed, done = as_count(self._callback_record.get("followed_to")), self.saved.progress.iteration or 0
        if followed is not None and followed < done:
            cause = f"A curve was carried up to step {followed}. Since then Trainer has followed its own arguments."
            fix = "Add lrshim.trainer.CarryCallback() to its callbacks, and resume from a checkpoint before the loss."
            yield Problem("carry-lost", cause, fix)
        if cause := _overridden(self.arguments, self.engine):
            yield Problem(
                "config-overrides", cause, "Keep the config's scheduler to stay on the curve, or re-plan the rest."
            )

    def as_source(self, overrides: Overrides) -> SavedRun:
        saved, record = super().as_source(overrides), self._callback_record
        iteration = saved.progress.iteration
        if saved.scheduler.state is None and record and iteration is not None:
            counter = iteration - (record["lead"] if isinstance(record.get("lead"), int) else 0)
            state = {metadata.KEY: record.get(metadata.KEY), "last_epoch": counter, "base_lrs": [0.0], "lr_lambdas": []}
            return saved.with_scheduler(state=state)
        if saved.scheduler.state is not None or overrides.step is not None:
            return saved
        if iteration is None:
            raise no_scheduler(saved.label, "The checkpoint has no global_step either. Give a Trainer checkpoint.")
        counter = max(0, iteration - saved.progress.offset)
        return saved.with_scheduler(origin=STATE)._replace(counter=counter, needs_its_log=True)

    def complete_from_log(self, saved: SavedRun, described: State | None, overrides: Overrides) -> SavedRun:
        from lrshim.frameworks.transformers import log

        return log.complete(saved, self.trainer_state, described, overrides)


class PretrainedReader(TrainerReader):
    """A folder of `save_pretrained`, which has weights and nothing about training."""

    @classmethod
    def open_folder(cls, folder: Path, overrides: Overrides) -> CheckpointReader | None:
        has_weights = any(folder.glob("*.safetensors")) or any(folder.glob("*model*.bin"))
        has_a_config = (folder / MODEL_CONFIG).exists() or (folder / ADAPTER_CONFIG).exists()
        is_trained = any(any(folder.glob(pattern)) for pattern in ("*sched*", "*/*sched*.pt", "*/*sched*.bin"))
        return cls.read_any_folder(folder, overrides) if has_weights and has_a_config and not is_trained else None


def _json_or_nothing(path: Path) -> dict[str, Any]:
    return files.read_json(path) if files.is_there(path) else {}


def _optimizer_paths(folder: Path) -> list[Path]:
    if files.is_there(folder / _OPTIMIZER):
        return [folder / _OPTIMIZER]
    return [folder / name for name in (FULL_OPTIMIZER, SHARDED_OPTIMIZER) if files.is_there(folder / name)]


def _read_training_state(folder: Path, optimizer_paths: Sequence[Path], engine: DeepSpeedReader | None) -> SavedRun:
    parts = [contents.read(path) for path in (folder / SCHEDULER, *optimizer_paths) if files.is_there(path)]
    if files.is_there(folder / SCHEDULER) and not parts[0].schedulers:
        raise no_scheduler(folder / SCHEDULER, "Use another copy of the checkpoint.")
    saved = assembly.from_files(str(folder), parts)
    if engine:
        saved = assembly.with_engine(saved, engine.saved)
    if files.is_there(folder / "scaler.pt"):
        return saved._replace(progress=saved.progress._replace(loss_scaling=True))
    return saved


def _with_the_loop(
    saved: SavedRun, state: Mapping[str, Any], arguments: Mapping[str, Any], engine: DeepSpeedReader | None
) -> SavedRun:
    """Add what trainer_state.json and training_args.bin say to what the scheduler's and the optimizer's files hold."""
    config = saved_config.read(saved, arguments, state, engine.engine_config if engine else {})
    if not engine:
        config = saved_config.doubt_a_handed_scheduler(config, saved, arguments)
    is_scaled = saved.progress.loss_scaling or arguments.get("fp16") is True
    progress = saved.progress._replace(iteration=None, loss_scaling=is_scaled)
    progress = progress.with_counters(STATE, iteration=as_count(state.get("global_step")))
    if converted := records.converted(state.get("stateful_callbacks")):
        offset, ahead = converted.get("offset"), converted.get("optimizer_offset")
        progress = progress._replace(
            offset=offset if isinstance(offset, int) else 0, optimizer_offset=ahead if isinstance(ahead, int) else None
        )
        config = replace(config, replanned_at=fact_if(as_count(converted.get("at")), STATE))
    notes = (*saved.notes, *filter(None, [_overridden(arguments, engine)]))
    return saved._replace(config=config, progress=progress, has_stock_loop=True, notes=notes)


def _overridden(arguments: Mapping[str, Any], engine: DeepSpeedReader | None) -> str:
    asked, ran = arguments.get("lr_scheduler_type"), view(engine and engine.engine_config.get("scheduler")).get("type")
    if not isinstance(asked, str) or not ran or ran == SAME_IN_DEEPSPEED.get(asked):
        return ""
    return f"TrainingArguments ask for {asked}, but the DeepSpeed config names {ran}, and that is what runs."

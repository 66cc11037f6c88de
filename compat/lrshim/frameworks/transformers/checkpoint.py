"""A Trainer checkpoint: plain, with DeepSpeed or FSDP, or nothing but weights or a trainer_state.json."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

from lrshim.errors import CheckpointError, about
from lrshim.formats import files
from lrshim.formats.plan import Plan
from lrshim.formats.scalars import as_count
from lrshim.formats.torchfile.file import TorchFile
from lrshim.formats.torchfile.nodes import at, view
from lrshim.frameworks.deepspeed.checkpoint import DeepSpeed
from lrshim.frameworks.transformers import records, rewriting, run_settings, saved_launch
from lrshim.frameworks.transformers.arguments import ADAM_ARGUMENTS
from lrshim.frameworks.transformers.rewriting import SAME_IN_DEEPSPEED, SCHEDULER
from lrshim.frameworks.transformers.saved_launch import ARGUMENTS, STATE
from lrshim.optimizer.adam import Adam, Settings
from lrshim.run import assembly, contents, facts, launch_record, stamp
from lrshim.run.checkpoint import Checkpoint, Groups, no_scheduler
from lrshim.run.exported import Export
from lrshim.run.facts import Fact
from lrshim.run.given import Given
from lrshim.run.snapshot import Snapshot
from lrshim.schedule.state import State
from lrshim.scheduler.launcher import Finding

_ADAPTER = "adapter_config.json"
_OPTIMIZERS = ("optimizer.pt", "optimizer.bin", "optimizer_0")


@dataclass(frozen=True, kw_only=True)
class Trainer(Checkpoint):
    trainer_state: Mapping[str, Any]
    arguments: Mapping[str, Any]
    #: The class of the saved lr_scheduler_type, as the pickle names it.
    kind_of_schedule: Any = None
    engine: DeepSpeed | None = None
    has_optimizer: bool = False

    precedence = 10
    launched = keeps_intervals = True
    loader = "Trainer"
    carrier = (r"\bCarryCallback\(", "lrshim.trainer.CarryCallback() among Trainer's callbacks")

    @classmethod
    def at(cls, folder: Path, given: Given) -> Checkpoint | None:
        whole = files.is_there(folder / SCHEDULER) and any(files.is_there(folder / name) for name in (ARGUMENTS, STATE))
        # A finished run leaves a trainer_state.json beside its checkpoints, which hold more.
        if whole or (files.is_there(folder / STATE) and not any(folder.glob("checkpoint-[0-9]*/"))):
            return cls.in_folder(folder, given)
        return None

    @classmethod
    def in_file(cls, path: Path, choice: str, given: Given) -> Checkpoint | None:
        if choice or path.is_dir() or not (path.name == STATE or files.is_json(path)):
            return None
        state = files.read_json(path)
        if path.name != STATE and "log_history" not in state:
            return None
        return cls._of(path, Snapshot(label=str(path)), state, {})

    @classmethod
    def in_folder(cls, folder: Path, given: Given) -> Trainer:
        engine = DeepSpeed.at(folder, given)
        optimizer = [] if engine else [folder / name for name in _OPTIMIZERS if files.is_there(folder / name)]
        optimizer = optimizer[:1] if folder / _OPTIMIZERS[0] in optimizer else optimizer
        parts = [contents.of_file(path) for path in (folder / SCHEDULER, *optimizer) if files.is_there(path)]
        if files.is_there(folder / SCHEDULER) and not parts[0].schedulers:
            raise no_scheduler(folder / SCHEDULER, "Use another copy of the checkpoint.")
        held = assembly.of_ranks(str(folder), parts)
        held = assembly.joined(held, engine) if engine else held
        if files.is_there(folder / "scaler.pt"):
            held = replace(held, progress=replace(held.progress, loss_scaling=True))
        file = TorchFile(folder / ARGUMENTS) if files.is_there(folder / ARGUMENTS) else None
        state = files.read_json(folder / STATE) if files.is_there(folder / STATE) else {}
        kind = view(file.root).get("lr_scheduler_type") if file else None
        with about(folder / ARGUMENTS):
            made = cls._of(folder, held, state, file.plain(view(file.root)) if file else {}, engine)
        made = replace(made, kind_of_schedule=kind, has_optimizer=bool(optimizer))
        made = replace(made, launch=made._with_run_settings())
        return replace(made, findings=(*(engine.findings if engine else ()), *made._findings()))

    def _with_run_settings(self) -> facts.Facts:
        adapter = files.read_json(self.root / _ADAPTER) if files.is_there(self.root / _ADAPTER) else {}
        settings = run_settings.saved(self.arguments, self.trainer_state, adapter)
        # The arguments of a converted checkpoint can be those of the target's old launch.
        batch_size = self.record and self.record.requires.get("batch_size")
        recorded = {"batch_size": Fact(batch_size, launch_record.NAME)} if as_count(batch_size) else {}
        return facts.joined(recorded, self.launch, {name: Fact(value, ARGUMENTS) for name, value in settings.items()})

    @classmethod
    def _of(
        cls,
        root: Path,
        held: Snapshot,
        state: dict[str, Any],
        arguments: dict[str, Any],
        engine: DeepSpeed | None = None,
    ) -> Trainer:
        launch = saved_launch.launch_of(held, arguments, state, engine.config if engine else {})
        launch, notes = (launch, ()) if engine else saved_launch.doubted(launch, held, arguments)
        progress = replace(held.progress, iteration=None).counting(STATE, iteration=as_count(state.get("global_step")))
        progress = replace(progress, loss_scaling=progress.loss_scaling or arguments.get("fp16") is True)
        if converted := records.converted(state.get("stateful_callbacks")):
            offset = converted.get("offset")
            ahead = converted.get("optimizer_offset")
            progress = replace(
                progress,
                offset=offset if isinstance(offset, int) else 0,
                optimizer_offset=ahead if isinstance(ahead, int) else None,
            )
            launch = facts.joined(launch, {"replanned_at": Fact(as_count(converted.get("at")), STATE)})
        overridden = _overridden(arguments, engine)
        notes = (*held.notes, *notes, *([overridden] if overridden else ()))
        snapshot = replace(held, launch=launch, progress=progress, own_loop=True, notes=notes)
        details = {"trainer_state": MappingProxyType(state), "arguments": MappingProxyType(arguments)}
        return cls(**vars(snapshot), **details, root=root, engine=engine)  # type: ignore[arg-type]

    @property
    def layout_name(self) -> str:
        is_fsdp = self.has_optimizer and not files.is_there(self.root / _OPTIMIZERS[0])
        return "deepspeed" if self.engine else "fsdp" if is_fsdp else ""

    def training_files(self) -> list[Path]:
        return [self.root / "scaler.pt", *(self.engine.training_files() if self.engine else ())]

    @property
    def loop_state(self) -> Mapping[str, Any]:
        return self.trainer_state

    def loop_files(self) -> list[Path]:
        return [self.root / STATE, self.root / ARGUMENTS, *self.root.glob("rng_state*.pth")]

    def has_built(self, adam: Adam) -> bool:
        """Trainer can be handed an optimizer. Its own has at most two groups, with the settings of its arguments."""
        if self.engine and self.engine.config.get("optimizer"):
            return True
        if len(adam.groups) > 2 or "suggested" in self.launch:
            return False
        if not self.arguments:
            return len(adam.groups) == 2
        stated = Settings(**{name: self.arguments.get(argument, 0.0) for name, argument in ADAM_ARGUMENTS.items()})
        expected = [stated, stated._replace(weight_decay=0.0)]
        is_alike = [group.settings for group in adam.groups] == (
            expected[: len(adam.groups)] if self.engine else expected
        )
        return is_alike and self._has_the_stated_kernel()

    def _has_the_stated_kernel(self) -> bool:
        if self.engine or not str(self.arguments.get("optim")).startswith("adamw_torch"):
            return True
        place = self.slot.groups_at[0][0].place
        is_fused = not place.path.is_dir() and view(at(TorchFile(place.path).root, place.keys)).get("fused") is True
        return place.path.is_dir() or is_fused == (self.arguments["optim"] == "adamw_torch_fused")

    def loaded_files(self) -> list[Path]:
        if not self.root.is_dir():
            return []
        own = [*super().loaded_files()]
        # An engine has the weights in its own files.
        usual = "adapter_model.safetensors" if files.is_there(self.root / _ADAPTER) else "model.safetensors"
        needed = [self.root / STATE, *([] if own or self.engine else [self.root / usual])]
        random = sorted(self.root.glob("rng_state*.pth"))
        if any(path.name != "rng_state.pth" for path in random) and not self.record:
            random += [
                self.root / f"rng_state_{rank}.pth" for rank in range(min(self.settings.get("ranks", 0), 1 << 16))
            ]
        optional = filter(files.is_there, (self.root / name for name in ("config.json", "scaler.pt")))
        return [*needed, *own, *optional, *random, *(self.engine.loaded_files() if self.engine else ())]

    def launch_for(self, export: Export) -> Mapping[str, Any]:
        launch, own = export.conversion.launch, facts.known(self.launch)
        if "lr_scheduler_type" not in launch:
            return {}
        added = {
            **run_settings.batch_arguments(export.training, own),
            **run_settings.data_order_arguments(export.training, self.arguments),
        }
        # Trainer names a checkpoint after global_step, so a run that counts from further back reuses names.
        step = export.setup.scheduler.launcher.iteration(export.setup)
        has_saved_so_far = export.training.is_the_sources and export.training.loader == self.loader
        if export.output and has_saved_so_far and step < export.source.step + export.source.lead.updates:
            added["output_dir"] = run_settings.new_output_dir(export.output)
        return added

    @property
    def _record(self) -> Mapping[str, Any]:
        """What lrshim's callback keeps in trainer_state.json."""
        return records.carried(self.trainer_state.get("stateful_callbacks"))

    def _findings(self) -> Iterator[Finding]:
        if not (self.engine or self._record or (self.has_optimizer and self.slot.state)):
            absent = SCHEDULER if self.has_optimizer else "optimizer file"
            cause = f"There is no {absent}, so Trainer skips the scheduler in silence and the warm-up restarts."
            fix = (
                "Run `lrshim convert SOURCE --to transformers --into` this folder, or add lrshim.trainer.CarryCallback."
            )
            yield Finding("scheduler-skipped", cause, fix)
        elif not (self._record or self.slot.state):
            cause = f"DeepSpeed saved no scheduler, nor is there a {SCHEDULER}: the warm-up restarts or the load fails."
            fix = "Run `lrshim convert` on this folder with `--to transformers --into` it, which writes one."
            yield Finding("scheduler-skipped", cause, fix)
        followed, done = as_count(self._record.get("followed_to")), self.progress.iteration or 0
        if followed is not None and followed < done:
            cause = f"A curve was carried up to step {followed}. Since then Trainer has followed its own arguments."
            fix = "Add lrshim.trainer.CarryCallback() to its callbacks, and resume from a checkpoint before the loss."
            yield Finding("carry-lost", cause, fix)
        if cause := _overridden(self.arguments, self.engine):
            yield Finding(
                "config-overrides", cause, "Keep the config's scheduler to stay on the curve, or re-plan the rest."
            )

    def as_source(self, given: Given, weigh: Callable[[Snapshot], State]) -> Snapshot:
        record, iteration = self._record, self.progress.iteration
        if self.slot.state is None and record and iteration is not None:
            counter = iteration - (record["lead"] if isinstance(record.get("lead"), int) else 0)
            state = {stamp.KEY: record.get(stamp.KEY), "last_epoch": counter, "base_lrs": [0.0], "lr_lambdas": []}
            return replace(self, slot=replace(self.slot, state=state))
        if self.slot.state is not None or given.step is not None:
            return self
        if iteration is None:
            raise no_scheduler(self.label, "It has no global_step either. Give a Trainer checkpoint.")
        from lrshim.frameworks.transformers import log

        return log.standing_in(self, self.trainer_state, given, weigh)

    def receive(self, state: State) -> tuple[State, Groups]:
        if not self.root.is_dir():
            raise CheckpointError(f"{self.root}: It has no weights. Give the checkpoint's folder.")
        state = replace(state, processes=1)
        if self.engine:
            return self.engine.receive(state)
        if self.has_optimizer:
            return state, self.slot.groups
        from lrshim.frameworks.transformers import new_optimizer

        optimizer, note = new_optimizer.for_weights(self.root, state, self.arguments)
        return state.noting(note), optimizer["param_groups"]

    def rewrite(self, export: Export) -> Plan:
        return rewriting.plan(self, export)


class Pretrained(Trainer):
    """A folder of `save_pretrained`: weights, and nothing about training."""

    precedence = Checkpoint.LAST_RESORT

    @classmethod
    def at(cls, folder: Path, given: Given) -> Checkpoint | None:
        weights = any(folder.glob("*.safetensors")) or any(folder.glob("*model*.bin"))
        described = (folder / "config.json").exists() or (folder / "adapter_config.json").exists()
        trained = any(any(folder.glob(pattern)) for pattern in ("*sched*", "*/*sched*.pt", "*/*sched*.bin"))
        return cls.in_folder(folder, given) if weights and described and not trained else None


def _overridden(arguments: Mapping[str, Any], engine: DeepSpeed | None) -> str:
    asked, ran = arguments.get("lr_scheduler_type"), view(engine and engine.config.get("scheduler")).get("type")
    if not isinstance(asked, str) or not ran or ran == SAME_IN_DEEPSPEED.get(asked):
        return ""
    return f"TrainingArguments ask for {asked}, but the DeepSpeed config names {ran}, and that is what runs."

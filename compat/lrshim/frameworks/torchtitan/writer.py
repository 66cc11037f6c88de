"""Writes a torchtitan checkpoint: a new one for 0.4, or a copy of a step's folder with another schedule."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import Any

from lrshim.checkpoint.reader import CheckpointReader
from lrshim.checkpoint.writer import CheckpointWriter, Groups, TargetRequirements
from lrshim.errors import CheckpointError
from lrshim.formats import dcp_items, files
from lrshim.formats.plan import NOWHERE, Assign, DataPosition, Edit, KeyPath, Plan, WriteText
from lrshim.formats.torchfile.nodes import view
from lrshim.frameworks.torch import new_files
from lrshim.frameworks.torchtitan import llama
from lrshim.frameworks.torchtitan.config import DTYPES, NO_CLIPPING
from lrshim.frameworks.torchtitan.file_names import MODEL_FILES, RECIPE, SAVED_JOB, SETTINGS, STEPS
from lrshim.frameworks.torchtitan.reader import TitanReader
from lrshim.launch.changes import PRECISION_CHANGED
from lrshim.models.config import ModelConfig, difference, require_accepted
from lrshim.models.layout import DeclaredModel
from lrshim.optimizer import kinds, state_dict
from lrshim.optimizer.state import OptimizerState
from lrshim.run.exported import Export
from lrshim.run.launch_record import Requirements
from lrshim.run.run import Run
from lrshim.run.saved_run import SavedRun
from lrshim.schedule.state import State
from lrshim.scheduler import releases

_RELEASE = releases.Release(0, 4)
_NO_INTO = "Leave out --into, and lrshim converts the weights too."
_LAYER = re.compile(r"(?<=^layers\\\.)\d+")


class TitanWriter(CheckpointWriter):
    template: TitanReader

    has_own_models = loads_by_name = needs_tied_names = True

    def trains_the_models_weights(self) -> bool:
        """torchtitan builds its model in float32 by itself."""
        return False

    @classmethod
    def in_place(cls, template: CheckpointReader, framework: str) -> CheckpointWriter | None:
        if framework == "torchtitan":
            raise CheckpointError("lrshim moves an optimizer's state only into a new torchtitan checkpoint.", _NO_INTO)
        return super().in_place(template, framework)

    @classmethod
    def beside_weights(cls, root: Path, layout: str) -> CheckpointWriter:
        raise CheckpointError("lrshim makes torchtitan's checkpoint only from a whole run.", _NO_INTO)

    @classmethod
    def new(cls, layout: str) -> CheckpointWriter:
        return cls(TitanReader(NOWHERE, SavedRun(str(NOWHERE))))

    @property
    def _has_a_recipe(self) -> bool:
        """True if the output is a folder with a recipe, which is new or is a copy of an earlier conversion's."""
        folder = self.template.converted_folder
        return self.is_new or (folder != self.root and files.is_there(folder / SETTINGS))

    def declare_model(self, config: ModelConfig, folder: Path | None) -> DeclaredModel:
        return llama.declare(config)

    def model_file_edits(self, run: Run, subfolder: str = MODEL_FILES) -> Iterator[Edit]:
        return super().model_file_edits(run, subfolder)

    def launch_file(self, run: Run, export: Export) -> tuple[str, str] | None:
        return (SETTINGS, json.dumps(export.conversion.launch, indent=2) + "\n") if self._has_a_recipe else None

    def next_step(self, output: Path, run: Run) -> str:
        if not self._has_a_recipe:
            return ""
        return (
            "# At the end of your function that builds torchtitan's config:\n"
            f"sys.path.insert(0, {str(output.absolute())!r})\n"
            f"from {RECIPE.removesuffix('.py')} import resume\n"
            "return resume(config)"
        )

    def arrange_tensors(self, run: Run, replaced: OptimizerState | None) -> Run:
        if not self.is_new:
            return super().arrange_tensors(run, replaced)
        assert run.model
        optimizer, label = run.optimizer, run.optimizer.label
        trained = {p.key for p in optimizer.parameters if p.has_state or not optimizer.step}
        if frozen := next((name for name in run.model.shapes() if name not in trained), None):
            cause = f"The source does not train {frozen}, and torchtitan's Llama trains all of its weights."
            raise CheckpointError(cause, "Choose another target.", path=label)
        if run.settings.precision == "fp16":
            problem = difference(PRECISION_CHANGED, "The source computes in fp16, and torchtitan would use bf16.")
            require_accepted([problem], run.accepted, label)
            run = replace(run, settings=run.settings._replace(precision="bf16"))
        # torchtitan refuses a pattern that matches no parameter.
        return run.with_optimizer(replace(optimizer, groups=tuple(g for g in optimizer.groups if g.parameters)))

    def fit_schedule(self, schedule: State, optimizer: OptimizerState | None) -> tuple[State, Groups]:
        version = schedule.to_version
        if self.is_new and version and releases.named(version, [releases.Release(0, 3), _RELEASE]) != _RELEASE:
            cause = f"lrshim writes the checkpoint of torchtitan {_RELEASE}, whose names {version} does not have."
            raise CheckpointError(cause, f"Resume on {_RELEASE}, and leave out --to-version.")
        return super().fit_schedule(schedule, optimizer)

    def requirements(self, run: Run, export: Export) -> TargetRequirements:
        if not self.is_new:
            launch = self._replanned_settings(run, export) if self._has_a_recipe else {}
            return TargetRequirements(launch, recorded=Requirements(moved=not self.template.has_a_data_loader or None))
        assert run.model
        settings, optimizer = run.settings, run.optimizer
        everything = [parameter.key for parameter in optimizer.parameters]
        optimizers = [
            {
                "name": "Adam" if optimizer.is_decoupled is False else "AdamW",
                "pattern": _pattern(group.keys, everything),
                "lr": lr,
                **kinds.group_options(group.hyperparameters),
            }
            for group, lr in zip(optimizer.groups, export.conversion.base_lrs, strict=True)
        ]
        clipping = {} if settings.clipping is None else {"max_norm": settings.clipping or NO_CLIPPING}
        training = {
            "global_batch_size": settings.batch_size,
            "mixed_precision_param": DTYPES.get(settings.precision or ""),
        }
        launch = {
            "optim": {"optimizer": {"optimizers": optimizers}, **clipping},
            "training": {name: value for name, value in training.items() if value},
            "model": dict(run.model.settings),
        }
        return TargetRequirements(launch, recorded=Requirements(moved=True))

    def _replanned_settings(self, run: Run, export: Export) -> dict[str, Any]:
        """Return the recipe's settings besides the schedule, with each optimizer's new peak."""
        path = self.template.converted_folder / SETTINGS
        old = files.read_json(path)
        optim, training = dict(view(old.get("optim"))), dict(view(old.get("training")))
        bases = zip(self.entry.groups, export.conversion.base_lrs, strict=False)
        peaks = {group.get("initial_lr"): base for group, base in bases}
        listed = view(optim.get("optimizer")).get("optimizers")
        if not (isinstance(listed, list) and all(view(own).get("lr") in list(peaks) for own in listed)):
            cause = "The optimizers in this file do not have the checkpoint's learning rates."
            raise CheckpointError(cause, "Correct the file, or move the step's folder out of this one.", path=path)
        optim["optimizer"] = {"optimizers": [{**own, "lr": peaks[own["lr"]]} for own in listed]}
        optim.pop("lr_scheduler", None)
        training.pop("steps", None)
        training |= {"global_batch_size": run.settings.batch_size} if run.settings.batch_size else {}
        return {**old, "optim": optim, "training": training}

    def _with_another_schedule(self, run: Run, export: Export, step: int) -> Plan:
        template, planned = self.template, super().plan(run, export)
        is_the_same_step = step == template.saved.progress.iteration
        planned = replace(
            planned,
            edits=(*planned.edits, Assign(KeyPath(self.root, keys=("train_state",)), {"step": step}, "train_state.")),
            data_position=DataPosition(step, None) if is_the_same_step and template.has_a_data_loader else None,
        )
        if not self._has_a_recipe:
            note = (
                f"This is one step's folder. Put it in the job's checkpoint folder as step-{step}, with no later step."
            )
            if template.optimizer_files and template.optimizer_files.needs_a_new_checkpoint:
                note += " torchtitan 0.3 has lr_scheduler outside optim, and the lr in optimizer.param_groups."
            return replace(planned, notes=(*planned.notes, note))
        # The recipe sets the schedule, so the copy is of the whole folder, with new settings and only this step.
        folder = template.converted_folder
        if not is_the_same_step:
            cause = (
                f"The new schedule numbers this step {step}, and lrshim does not rename a step in a recipe's folder."
            )
            fix = "Copy the step's folder out of this one, and give that copy with --config."
            raise CheckpointError(cause, fix, path=self.root)
        if self.output and self.output.absolute().is_relative_to(folder.absolute()):
            raise CheckpointError("The output would be inside the folder that it copies.", "Change -o.", path=folder)
        others = {*self.root.parent.iterdir(), folder / SAVED_JOB, folder / "__pycache__"} - {self.root}
        return replace(planned, root=folder, left_out=frozenset(others))

    def plan(self, run: Run, export: Export) -> Plan:
        step = export.setup.scheduler.launcher.iteration(export.setup)
        if not self.is_new:
            return self._with_another_schedule(run, export, step)
        state = {
            **run.weights.tensors,
            **run.master_weights,
            "optimizer": _flattened(run.optimizer, export),
            "lr_scheduler": dict(export.conversion.state_dict or {}),
            # The tokens are counted for each rank, and only for the log.
            "train_state": {"step": step, "ntokens_seen": 0},
        }
        recipe = resources.files(__package__).joinpath("recipe.py.txt").read_text()
        new = dcp_items.new_folder(self.root / STEPS / f"step-{step}", state, "the weights and Adam's state")
        note = f"The output is for torchtitan {_RELEASE}, and the run saves its later checkpoints there too."
        return Plan(
            self.root, (*new, WriteText(self.root / RECIPE, recipe, ("the next launch",))), (note, llama.MASKING)
        )


def _flattened(optimizer: OptimizerState, export: Export) -> dict[str, Any]:
    """torchtitan saves an item for each slot of each parameter, and repeats a group's settings for each member."""
    nested = state_dict.new(optimizer, new_files.group_lrs(export), fused=True, by_name=True)
    items = {f"state.{name}.{slot}": value for name, own in nested["state"].items() for slot, value in own.items()}
    for group in nested["param_groups"]:
        members = group.pop("params")
        items |= {f"param_groups.{name}.{key}": value for name in members for key, value in group.items()}
    return items


def _pattern(members: Sequence[str], everything: Sequence[str]) -> str:
    """Return a regular expression that finds exactly a group's names."""
    plain = {name: re.escape(name) for name in everything}
    in_any_layer = {name: _LAYER.sub(r"\\d+", pattern) for name, pattern in plain.items()}
    split = {in_any_layer[name] for name in set(everything) - set(members)}
    if not split:
        return ".*"
    own = dict.fromkeys(plain[name] if in_any_layer[name] in split else in_any_layer[name] for name in members)
    return f"^({'|'.join(own)})$"

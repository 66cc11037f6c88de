"""The writer of a checkpoint format. `plan` is the only way in which a checkpoint is written."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from lrshim import registry
from lrshim.checkpoint.optimizer_files import OptimizerFiles
from lrshim.checkpoint.reader import CheckpointReader, no_scheduler
from lrshim.checkpoint.schedule_edits import schedule_edits
from lrshim.errors import CheckpointError
from lrshim.formats import files
from lrshim.formats.content import copy_of
from lrshim.formats.plan import NOWHERE, Edit, MakeFile, Plan, WriteText
from lrshim.formats.tensors import Shape
from lrshim.formats.weights import Weights
from lrshim.models.config import ModelConfig
from lrshim.models.layout import DeclaredModel
from lrshim.optimizer.kinds import ADAM_KIND, MuonSettings, OptimizerKind
from lrshim.optimizer.names import parameter_key, strip_wrappers
from lrshim.optimizer.state import OptimizerState
from lrshim.run.exported import Export
from lrshim.run.launch_record import NO_REQUIREMENTS, Requirements
from lrshim.run.run import Run
from lrshim.run.saved_run import SavedRun, SchedulerEntry
from lrshim.schedule.state import State
from lrshim.schedule.values import FrozenMap

Groups = Sequence[Mapping[str, Any]]


class SkipsSchedulerError(CheckpointError):
    """The framework would load no scheduler from this target. `carry` says how a script can carry a curve into it."""

    def __init__(self, cause: str, source: State, carry: str, *, path: object = None) -> None:
        super().__init__(cause, path=path)
        self.source, self.carry = source, carry


class TargetRequirements(NamedTuple):
    """What the launch from a written checkpoint must have, besides the scheduler's settings."""

    #: Launch settings that keep the batch size and the order of the data.
    launch: Mapping[str, Any] = FrozenMap()
    #: Launch settings without which a moved optimizer does not load.
    loading: Mapping[str, Any] = FrozenMap()
    #: What `check` must find in that launch.
    recorded: Requirements = NO_REQUIREMENTS
    #: True if, with this launch, the loop's own loader goes on with the run's samples.
    keeps_the_samples: bool = False


class MuonRule(NamedTuple):
    """The closest that a target's Muon comes to the source's."""

    settings: MuonSettings
    #: Whether the target gives a parameter, by its name and shape, to Muon. None if a script can choose.
    takes: Callable[[str, Shape], bool | None]
    #: True if Muon's matrices and Adam's share one weight decay.
    has_one_weight_decay: bool = False


@dataclass(frozen=True, eq=False, repr=False)
class CheckpointWriter:
    """Plans a copy of a template, which is a checkpoint or a folder of weights, with a run put in.

    A new checkpoint has an empty template, at NOWHERE.

    A conversion calls `arrange_tensors` if the run has an optimizer, and then `fit_schedule`, `requirements` and
    `plan`. This class by itself rewrites the scheduler and the optimizer's state in the files where they are.
    """

    template: CheckpointReader
    #: The template's optimizer, if the run's optimizer takes its place.
    replaced: OptimizerFiles | None = None
    #: The value of --layout.
    layout: str = ""
    #: Where the copy will be written, if that is known.
    output: Path | None = None

    #: True if `fit_schedule` can tell which group has the embeddings.
    knows_its_embeddings: ClassVar[bool] = False
    #: True if `plan` sets the loop's epoch, so that a scheduler that is stepped once an epoch can go on.
    counts_its_epochs: ClassVar[bool] = False
    #: True if the loop takes its intervals of saving, logging and evaluating from the checkpoint.
    keeps_intervals: ClassVar[bool] = False
    #: True if the loop finds each parameter's state by name, so that the order within a group does not matter.
    loads_by_name: ClassVar[bool] = False
    #: What happens to the loss if a move adds or drops rows of padding in the vocabulary.
    padding_effect: ClassVar[str] = ""
    #: True if the framework builds models of its own. Every other framework trains the module that a script gives it.
    has_own_models: ClassVar[bool] = False
    #: True if the loop's module has the model as an attribute.
    wraps_its_model: ClassVar[bool] = False
    #: True if the optimizer has fp32 master weights, so that the model's own weights can be in half precision.
    keeps_master_weights: ClassVar[bool] = False
    #: True if the loop loads its weights with `load_state_dict`, which needs every name of a tied weight.
    needs_tied_names: ClassVar[bool] = False
    #: True if a LoRA run goes on from an adapter's file, and False if it needs the base model's weights too.
    loads_an_adapter_file: ClassVar[bool] = False

    @classmethod
    def in_place(cls, template: CheckpointReader, framework: str) -> CheckpointWriter | None:
        """Return a writer that replaces a checkpoint's optimizer, or None. `framework` is the one that --to names."""
        return cls(template, template.optimizer_files) if template.optimizer_files else None

    @classmethod
    def beside_weights(cls, root: Path, layout: str) -> CheckpointWriter:
        """Return a writer that makes a new checkpoint from some weights."""
        return cls(CheckpointReader(root, SavedRun(str(root))), layout=layout)

    @classmethod
    def new(cls, layout: str) -> CheckpointWriter:
        """Return a writer that makes a checkpoint from nothing but a run."""
        return cls.beside_weights(NOWHERE, layout)

    @property
    def is_new(self) -> bool:
        return self.root == NOWHERE

    @property
    def root(self) -> Path:
        return self.template.root

    @property
    def entry(self) -> SchedulerEntry:
        return self.template.saved.scheduler

    # What the target is like

    def optimizer_kinds(self) -> Collection[OptimizerKind]:
        """Return the optimizers whose state this writer can give the target."""
        return (ADAM_KIND,)

    def trains_the_models_weights(self) -> bool:
        """True if the optimizer keeps no master weights, so that the dtype of the user's model sets the precision."""
        return not (self.keeps_master_weights or (self.replaced and self.replaced.keeps_master_weights))

    def casts_state_on_load(self, kind: OptimizerKind) -> bool:
        """True if the target loads its state in the weights' dtype, as torch's optimizers do."""
        return self.trains_the_models_weights()

    def muon_rule(self, wanted: MuonSettings, lr_ratio: float) -> MuonRule:
        """For a writer that has Muon. `lr_ratio` is Muon's learning rate as a multiple of Adam's."""
        raise NotImplementedError

    def read_weights(self) -> Weights:
        """Return the template's weights, which a move proves to be the source's."""
        from lrshim.checkpoint import weight_files

        return self.replaced.weights if self.replaced else weight_files.find(self.root)

    def is_decoupled(self, weights: Weights) -> bool | None:
        """True if the target's weight decay is AdamW's. None if that is not known, or if the script can choose."""
        return self.template.optimizer.is_decoupled if self.replaced else None

    def other_weight_forms(self, weights: Weights) -> list[Weights]:
        """Return the copies of the weights in other forms that stay in the output, and so must be updated too."""
        from lrshim.checkpoint import weight_files

        return weight_files.equal_forms(weights) if self.replaced else []

    def declare_model(self, config: ModelConfig, folder: Path | None) -> DeclaredModel:
        """Return the target's form of a model. `folder` may have the config from which that model first came."""
        model: DeclaredModel = registry.load(registry.DECLARE_MODEL)(config, folder)
        return model

    def has_an_adapter(self, run: Run) -> bool:
        name = registry.load(registry.ADAPTER_CONFIG)
        return name in run.model_files or (self.root / name).exists()

    def weights_file(self, run: Run, is_an_adapter: bool) -> str:
        """Return the name of a new checkpoint's file of weights, or of the index of its shards."""
        return "adapter_model.safetensors" if is_an_adapter else "model.safetensors"

    def launch_file(self, run: Run, export: Export) -> tuple[str, str] | None:
        """Return the name and the text of the launch, in the form that the target reads."""
        return None

    def optimizer_calls(self, run: Run) -> Mapping[str, str]:
        """Return the Python call that builds each optimizer from `groups`, by the suffix of its variable's name."""
        return {"": f"{registry.load(registry.OPTIMIZER_CLASS)(run.optimizer)}(groups)"}

    def next_step(self, output: Path, run: Run) -> str:
        """Return the lines of Python or shell that go on from the output."""
        return ""

    # The steps of a conversion

    def arrange_tensors(self, run: Run, replaced: OptimizerState | None) -> Run:
        """Return the run with its parameters in the target's groups, and its weights in a file that the target loads.

        `replaced` is the template's own optimizer, with its parameters named.
        """
        if replaced:
            return run.with_optimizer(run.optimizer.regroup_like(replaced))
        from lrshim.optimizer import naming

        model = naming.first_with((parameter.key for parameter in run.optimizer.parameters), run.models)
        if model is None:
            raise naming.OrderError("Nothing gives the order of the model's parameters.", path=run.weights.label)
        places = {parameter_key(name): index for index, name in enumerate(model.with_frozen or model.shapes)}
        members = [sorted(group.keys, key=places.__getitem__) for group in run.optimizer.groups]
        return run.with_optimizer(run.optimizer.regroup(members))

    def fit_schedule(self, schedule: State, optimizer: OptimizerState | None) -> tuple[State, Groups]:
        """Return the schedule with what the target adds to it, and the options of the groups that it will drive."""
        if self.entry.state is None and (optimizer is None or self.replaced):
            fix = " ".join([*self.template.saved.notes, "Give a checkpoint that was saved with its scheduler."])
            raise no_scheduler(self.root, fix)
        return schedule, self.group_options(optimizer)

    def requirements(self, run: Run, export: Export) -> TargetRequirements:
        return TargetRequirements()

    def plan(self, run: Run, export: Export) -> Plan:
        """Return the edits that turn a copy of the template into the converted checkpoint."""
        edits = schedule_edits(self.entry, export)
        if self.replaced:
            if self.replaced.keeps_master_weights:
                run = replace(run, master_weights={})
            edits = (*self.replaced.replace_state(run.optimizer), *self.weight_edits(run), *edits)
        notes = (
            () if self.entry.groups else ("There are no optimizer groups, so set each `lr` yourself after loading.",)
        )
        return Plan(self.root, edits, notes)

    # For subclasses

    def group_options(self, optimizer: OptimizerState | None) -> Groups:
        if optimizer is None:
            return self.entry.groups
        return [{"weight_decay": group.hyperparameters.weight_decay} for group in optimizer.groups]

    def weight_edits(self, run: Run) -> Iterator[Edit]:
        """Yield the edits that put the master weights and the buffers in the weights' files."""
        new = {parameter_key(name): tensor for name, tensor in {**run.buffers, **run.master_weights}.items()}
        for form in (run.weights, *self.other_weight_forms(run.weights)):
            changed = {name: new[parameter_key(name)] for name in form.tensors if parameter_key(name) in new}
            yield from form.replacing(changed, "the source's master weights and buffers")

    def config_edits(self, run: Run) -> Iterator[Edit]:
        """Yield the edit that makes the model's config name the dtype of the weights that `weight_edits` writes."""
        yield from registry.load(registry.MODEL_CONFIG_EDITS)(self.root, run)

    def model_file_edits(self, run: Run, subfolder: str = "") -> Iterator[Edit]:
        change = "the model's config or tokenizer"
        for name, content in run.model_files.items():
            path = self.root / subfolder / name
            if isinstance(content, str):
                yield WriteText(path, content, (change,))
            else:
                with files.opened(content):  # refuses a dangling link or a Git LFS pointer
                    yield MakeFile(path, copy_of(content), "copied from the source")

    def with_weights_in(self, run: Run, name: str, with_tied_names: bool = False) -> Run:
        """Return the run with its weights under the bare model's names, to be written to a new file."""
        from lrshim.formats.weights import Weights
        from lrshim.optimizer.naming import Model

        aliases = {} if with_tied_names else Model.of(run.weights).ties
        renamed = {strip_wrappers(old): tensor for old, tensor in run.weights.tensors.items()}
        kept = {new: tensor for new, tensor in renamed.items() if new not in aliases}
        return replace(run, weights=Weights(run.weights.label, kept, run.weights.is_ordered, home=self.root / name))

    def require_a_folder(self) -> Path:
        if not (self.is_new or self.root.is_dir()):
            fix = "Give --into a folder that has this file."
            raise CheckpointError("The new files go beside the weights.", fix, path=self.root)
        return self.root

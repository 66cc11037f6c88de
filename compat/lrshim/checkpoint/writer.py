"""A checkpoint as what takes Adam's state: what each framework's writer implements."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

from lrshim.errors import CheckpointError
from lrshim.formats import weights
from lrshim.formats.plan import Edit, Plan
from lrshim.formats.weights import Weights
from lrshim.optimizer import matching, naming
from lrshim.optimizer.matching import MatchedState
from lrshim.optimizer.names import parameter_key, strip_wrappers
from lrshim.optimizer.naming import Model
from lrshim.optimizer.state import OptimizerState
from lrshim.run.checkpoint import Checkpoint, Groups
from lrshim.run.exported import Export
from lrshim.run.store import Store
from lrshim.schedule.state import State

#: Gives what is known of the model, each time afresh.
Models = Callable[[], Iterable[Model]]


@dataclass(frozen=True)
class Receiver:
    """As it is, one that makes a new checkpoint beside some weights, with the source's groups."""

    #: What the schedule is fitted to.
    checkpoint: Checkpoint
    weights: Weights
    #: The state that it has now, if the new one takes its place.
    store: Store | None = None
    #: That state, with its parameters named.
    own: OptimizerState | None = None

    #: What it does to the loss if a move adds or drops rows of padding.
    on_padding: ClassVar[str] = ""
    #: Whether its loader finds each parameter's state by name, so that the order within a group does not matter.
    loads_by_name: ClassVar[bool] = False

    @classmethod
    def beside(cls, folder: Checkpoint, weights: Weights) -> Receiver:
        return cls(folder, weights)

    @property
    def is_decoupled(self) -> bool | None:
        """None if its optimizer can be built as the source's was, or if nothing shows it."""
        return self.store.adam.is_decoupled if self.store else None

    def grouped(self, adam: OptimizerState, models: Models) -> OptimizerState:
        """In the target's groups and order, and under its names."""
        if self.own:
            return adam.regroup_like(self.own)
        model = naming.having((parameter.key for parameter in adam.parameters), models())
        if model is None:
            raise naming.OrderError(f"{self.weights.label}: Nothing gives the order of its parameters.")
        places = {parameter_key(name): index for index, name in enumerate(model.with_frozen or model.shapes)}
        return adam.regroup([sorted(group.keys, key=places.__getitem__) for group in adam.groups])

    def loadable(self, matched: MatchedState, models: Models) -> Weights:
        """Its weights, in a file that the target loads."""
        return self.weights

    def saved_anew(self, name: str, with_tied_names: bool = False) -> Weights:
        """Its weights under the bare model's names, to be written to a new file in place of the ones that have them."""
        aliases = {} if with_tied_names else Model.of(self.weights).ties
        held = {
            strip_wrappers(own): tensor
            for own, tensor in self.weights.tensors.items()
            if strip_wrappers(own) not in aliases
        }
        return Weights(self.weights.label, held, self.weights.is_ordered, home=self.checkpoint.root / name)

    def receive(self, state: State, adam: OptimizerState) -> tuple[State, Groups]:
        if self.store:
            state = self.checkpoint.receive(state)[0]
        return state, [{"weight_decay": group.hyperparameters.weight_decay} for group in adam.groups]

    def launch(self, export: Export, adam: OptimizerState) -> Mapping[str, Any]:
        """What the target needs in order to load it, besides the schedule's and the optimizer's settings."""
        return {}

    def plan(self, export: Export, matched: MatchedState, models: Models) -> Plan:
        raise NotImplementedError

    def requirements(self, export: Export, matched: MatchedState) -> Mapping[str, Any]:
        """The settings of its framework's own that `check` must find in the next launch."""
        return {}

    def with_masters(self, matched: MatchedState) -> Iterable[Edit]:
        """For an optimizer that updates the weights themselves."""
        by_key = {parameter_key(name): master for name, master in {**matched.restored, **matched.rounded}.items()}
        for held in (self.weights, *self.other_forms):
            masters = {name: by_key[parameter_key(name)] for name in held.tensors if parameter_key(name) in by_key}
            yield from held.replacing(masters, "the source's master weights and buffers")

    @cached_property
    def other_forms(self) -> list[Weights]:
        """FSDP's other form of the same weights, which stays in the output beside them."""
        entry = self.weights.entry
        if not (self.store and entry and entry.name in weights.FSDP_FORMS):
            return []
        found = (
            weights.at(path)
            for name in weights.FSDP_FORMS
            if (path := entry.with_name(name)) != entry and path.exists()
        )
        return [other for other in found if not matching.first_difference(other, self.weights)]


Maker = Callable[[Checkpoint, Weights], Receiver]


def only_its_own_layout(folder: Checkpoint, weights: Weights) -> Receiver:
    raise CheckpointError("The loop that --to names does not load that layout. Leave out --layout, or change --to.")


class InPlace(Receiver):
    """A checkpoint that keeps its files and its groups."""

    def plan(self, export: Export, matched: MatchedState, models: Models) -> Plan:
        assert self.store
        plan = self.checkpoint.rewrite(export)
        masters = self.with_masters(matched._replace(rounded={}) if self.store.keeps_masters else matched)
        counters = self.checkpoint.counter_edits(self.store.adam.step, matched.optimizer.step)
        return replace(plan, edits=(*self.store.edits(matched.optimizer), *masters, *counters, *plan.edits))

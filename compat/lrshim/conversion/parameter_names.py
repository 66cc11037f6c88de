"""Names the parameters of the source's optimizer and of the target's, and asks where only a script knows them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from lrshim.errors import MissingFactError
from lrshim.export.request import Target
from lrshim.optimizer import owners
from lrshim.optimizer.name_list import NameList
from lrshim.optimizer.names import parameter_key
from lrshim.optimizer.naming import Model, OrderError
from lrshim.optimizer.owners import Evidence, UnknownOrderError
from lrshim.optimizer.state import OptimizerState
from lrshim.run.receiver import Receiver
from lrshim.run.store import Store, models_of, why_not_built

_PRINTS_THE_NAMES = (
    "names = {parameter: name for name, parameter in model.named_parameters()}",
    'print(*(names[p] for group in optimizer.param_groups for p in group["params"]), sep="\\n")',
)
_RECORDS_THEM = (
    "From torch 2.6 on, an optimizer that is given named parameters, as in AdamW(model.named_parameters()), records "
    "their names, and then nothing has to be asked."
)


class Names:
    """One move's evidence. `--names` is the source's list if the source needs one, and otherwise the target's."""

    def __init__(self, source: Store | None, receiver: Receiver, target: Target) -> None:
        self._source, self._receiver, self._target = source, receiver, target
        self._listed = target.names and NameList.at(target.names)
        self._to_listed = target.to_names and NameList.at(target.to_names)
        #: The source's list, where its order is that of the model or will do for the target's script.
        self._fallback: NameList | None = None

    @cached_property
    def _target_is_indexed(self) -> bool:
        return bool(self._receiver.store and not owners.is_named(self._receiver.store.adam))

    @property
    def _is_the_source(self) -> bool:
        own = self._receiver.store
        return bool(self._source and own and own.holders[0].path.resolve() == self._source.holders[0].path.resolve())

    def of_source(self, adam: OptimizerState) -> tuple[OptimizerState, bool]:
        """The source's optimizer with its names, and whether a list has said which parameters are trained."""
        assert self._source
        evidence, listed = self._evidence(self._source, self._receiver), self._listed
        if listed and not self._is_for_the_target(adam, evidence):
            if owners.is_named(adam):
                return listed.selecting_from(adam), True
            is_in_model_order = evidence.is_built_by_the_framework or evidence.has_model_order
            self._fallback = listed if is_in_model_order or not self._receiver.checkpoint.launched else None
            self._to_listed = self._to_listed or (listed if self._is_the_source else None)
            return owners.by_list(adam, listed, evidence), True
        self._to_listed = self._to_listed or listed
        is_listed = bool(listed and owners.is_named(adam) and _lists(listed, adam) and not self._target_is_indexed)
        try:
            named = owners.by_evidence(adam, evidence)
        except UnknownOrderError as error:
            raise self._question(error, "--names") from None
        return (listed.selecting_from(named), True) if listed and is_listed else (named, False)

    def _is_for_the_target(self, adam: OptimizerState, evidence: Evidence) -> bool:
        if self._to_listed:
            return False
        if owners.is_named(adam):
            return True
        if not self._target_is_indexed or self._is_the_source:
            return False
        try:
            owners.by_evidence(adam, replace(evidence, has_model_order=False))
        except UnknownOrderError:
            return False
        return True

    def of_target(self, receiver: Receiver, adam: OptimizerState) -> tuple[Receiver, OptimizerState]:
        """The receiver with its own optimizer's names. `adam` is the source's, under the target's names."""
        if receiver.store is None:
            return receiver, self._to_listed.selecting_from(adam) if self._to_listed else adam
        own, evidence = receiver.store.adam, self._evidence(receiver.store, receiver)
        if owners.is_named(own):
            if self._to_listed:
                self._to_listed.require_known({parameter.key: parameter for parameter in own.parameters})
        elif self._to_listed:
            own = owners.by_list(own, self._to_listed, evidence)
        else:
            try:
                own = owners.by_evidence(own, evidence)
            except UnknownOrderError as error:
                raise self._question(error, "--to-names" if self._listed else "--names") from None
        # A member that has had no gradient stays in its group, with the target's weight for a master.
        held = {parameter_key(name): tensor for name, tensor in receiver.weights.tensors.items()}
        own = own.with_parameters(
            p if p.has_state else replace(p, master=p.master or held.get(p.key)) for p in own.parameters
        )
        return replace(receiver, own=own), adam

    def models(self) -> Iterator[Model]:
        """What gives the order of the target's parameters, the best first."""
        if listed := self._to_listed or (None if self._source else self._listed):
            yield listed.model
        own = self._receiver.weights, self._receiver.checkpoint.root
        yield from models_of(own, *([(self._source.weights, self._source.checkpoint.root)] if self._source else []))
        if self._fallback:
            yield self._fallback.model

    def _evidence(self, store: Store, receiver: Receiver) -> Evidence:
        assert self._source
        sides = [(self._source.weights, self._source.checkpoint.root), (receiver.weights, receiver.checkpoint.root)]
        if store is not self._source:
            sides.reverse()
        is_built = store.checkpoint.has_built(store.adam)
        return Evidence(
            sides[0][0], lambda: models_of(*sides), is_built, self._target.model_order, store is self._source
        )

    def question_for_the_target(self, error: OrderError) -> MissingFactError:
        unknown = UnknownOrderError(str(error), needs_a_list=True, lacks_a_model=True)
        return self._question(unknown, "--to-names" if self._listed and not self._to_listed else "--names")

    def _question(self, error: UnknownOrderError, flag: str) -> MissingFactError:
        if not error.needs_a_list:
            way = (
                "If each group lists its parameters in the model's order, as when it is built from "
                "model.parameters(), give --model-order. Otherwise give"
            )
        elif error.lacks_a_model:
            folders: list[Path] = [self._receiver.checkpoint.root]
            folders += [self._source.checkpoint.root] if self._source else []
            cause = next(filter(None, map(why_not_built, folders)), "Put the model's config.json beside its weights.")
            way = f"{cause} Or give"
        else:
            way = "Give"
        question = MissingFactError(
            f"{error} {way} {flag} FILE, where FILE has what the two lines below print in the script that builds "
            f"that optimizer. {_RECORDS_THEM}",
            flag.removeprefix("--").replace("-", "_"),
        )
        question.code = _PRINTS_THE_NAMES
        return question


def _lists(listed: NameList, adam: OptimizerState) -> bool:
    """Whether the list has the source's names, and not those of a target whose model names them otherwise."""
    return set(map(parameter_key, listed.lines)) <= {parameter.key for parameter in adam.parameters}

"""Names the parameters of the source's optimizer and of the target's, and asks where only a script knows them."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from pathlib import Path

from lrshim.checkpoint.models import ModelEvidence, Side, why_not_built
from lrshim.checkpoint.reader import CheckpointReader
from lrshim.checkpoint.writer import CheckpointWriter
from lrshim.conversion.request import TargetRequest
from lrshim.errors import MissingFactError
from lrshim.formats.weights import Weights
from lrshim.optimizer import owners
from lrshim.optimizer.name_list import NameList
from lrshim.optimizer.names import parameter_key
from lrshim.optimizer.naming import OrderError
from lrshim.optimizer.owners import Evidence, UnknownOrderError
from lrshim.optimizer.state import OptimizerState

_PRINTS_THE_NAMES = (
    "names = {parameter: name for name, parameter in model.named_parameters()}",
    'print(*(names[p] for group in optimizer.param_groups for p in group["params"]), sep="\\n")',
)
_RECORDS_THEM = (
    "From torch 2.6 on, an optimizer that is given named parameters, as in AdamW(model.named_parameters()), records "
    "their names, and then nothing has to be asked."
)


class ParameterNames:
    """The evidence for one move. `--names` is the source's list if the source needs one, and otherwise the target's."""

    def __init__(
        self,
        source: CheckpointReader | None,
        writer: CheckpointWriter,
        request: TargetRequest,
        model_folder: Path | None = None,
    ) -> None:
        """`model_folder` has the model's config, for a target that has no folder yet."""
        self._target_folder = model_folder or writer.root
        self._source, self._writer, self._request = source, writer, request
        self._listed = request.names and NameList.at(request.names)
        self._target_list = request.to_names and NameList.at(request.to_names)
        #: The source's list, if its order is that of the model or will do for the target's script.
        self._fallback: NameList | None = None

    @property
    def _source_side(self) -> Side | None:
        files = self._source and self._source.optimizer_files
        return Side(files.weights, self._source.root) if self._source and files else None

    @cached_property
    def _target_is_indexed(self) -> bool:
        return bool(self._writer.replaced and not owners.is_named(self._writer.template.optimizer))

    @property
    def _target_is_the_source(self) -> bool:
        ours, theirs = self._source and self._source.optimizer_files, self._writer.replaced
        return bool(ours and theirs and ours.places[0].path.resolve() == theirs.places[0].path.resolve())

    def name_the_source(self, optimizer: OptimizerState, target: Weights) -> tuple[OptimizerState, bool]:
        """Return the source's optimizer with its names, and whether a list has said which parameters are trained."""
        assert self._source and self._source_side
        evidence = self._evidence(self._source, self._source_side, Side(target, self._target_folder), is_source=True)
        listed = self._listed
        if listed and not self._list_is_the_targets(optimizer, evidence):
            return self._by_the_list(optimizer, listed, evidence), True
        self._target_list = self._target_list or listed
        try:
            named = owners.by_evidence(optimizer, evidence)
        except UnknownOrderError as error:
            raise self._question(error, "--names") from None
        if listed and owners.is_named(optimizer) and _lists(listed, optimizer) and not self._target_is_indexed:
            return listed.selecting_from(named), True
        return named, False

    def _by_the_list(self, optimizer: OptimizerState, listed: NameList, evidence: Evidence) -> OptimizerState:
        if owners.is_named(optimizer):
            return listed.selecting_from(optimizer)
        is_in_model_order = evidence.is_built_by_the_framework or evidence.has_model_order
        if is_in_model_order or not self._writer.template.loop.has_launcher:
            self._fallback = listed
        if self._target_is_the_source:
            self._target_list = self._target_list or listed
        return owners.by_list(optimizer, listed, evidence)

    def _list_is_the_targets(self, optimizer: OptimizerState, evidence: Evidence) -> bool:
        if self._target_list:
            return False
        if owners.is_named(optimizer):
            return True
        if not self._target_is_indexed or self._target_is_the_source:
            return False
        try:
            owners.by_evidence(optimizer, replace(evidence, has_model_order=False))
        except UnknownOrderError:
            return False
        return True

    def select_trained(self, optimizer: OptimizerState) -> OptimizerState:
        """For a new checkpoint: return the optimizer with only the parameters that the target's list has."""
        return self._target_list.selecting_from(optimizer) if self._target_list else optimizer

    def name_the_target(self, target: Weights) -> OptimizerState:
        """Return the template's own optimizer with its names."""
        own, listed = self._writer.template.optimizer, self._target_list
        evidence = self._evidence(
            self._writer.template, Side(target, self._target_folder), self._source_side, is_source=False
        )
        if owners.is_named(own):
            if listed:
                listed.require_known({parameter.key: parameter for parameter in own.parameters})
        elif listed:
            own = owners.by_list(own, listed, evidence)
        else:
            try:
                own = owners.by_evidence(own, evidence)
            except UnknownOrderError as error:
                raise self._question(error, "--to-names" if self._listed else "--names") from None
        # A member that has had no gradient stays in its group, with the target's weight as its master weights.
        by_key = {parameter_key(name): tensor for name, tensor in target.tensors.items()}
        return own.with_parameters(
            p if p.has_state else replace(p, master=p.master or by_key.get(p.key)) for p in own.parameters
        )

    def target_models(self, target: Weights) -> ModelEvidence:
        """Return what gives the order of the target's parameters."""
        listed = self._target_list or (None if self._source else self._listed)
        fallback = self._fallback.model if self._fallback else None
        return ModelEvidence(
            Side(target, self._target_folder), self._source_side, listed.model if listed else None, fallback
        )

    def _evidence(self, checkpoint: CheckpointReader, own: Side, other: Side | None, is_source: bool) -> Evidence:
        is_built = checkpoint.framework_built(checkpoint.optimizer)
        return Evidence(own.weights, ModelEvidence(own, other).__iter__, is_built, self._request.model_order, is_source)

    def question_for_the_target(self, error: OrderError) -> MissingFactError:
        unknown = UnknownOrderError(str(error), needs_a_list=True, lacks_a_model=True)
        return self._question(unknown, "--to-names" if self._listed and not self._target_list else "--names")

    def _question(self, error: UnknownOrderError, flag: str) -> MissingFactError:
        if not error.needs_a_list:
            way = (
                "If each group lists its parameters in the model's order, as when it is built from "
                "model.parameters(), give --model-order. Otherwise give"
            )
        elif error.lacks_a_model:
            folders: list[Path] = [self._target_folder]
            folders += [self._source.root] if self._source else []
            usual = "Give --model the folder with the model's config.json. With --into, put that beside its weights."
            cause = next(filter(None, map(why_not_built, folders)), usual)
            way = f"{cause} Or give"
        else:
            way = "Give"
        question = MissingFactError(
            f"{error} {way} {flag} FILE, where FILE has what the two lines below print in the script that builds "
            f"that optimizer. {_RECORDS_THEM}",
            flag.removeprefix("--").replace("-", "_"),
        )
        question.example = _PRINTS_THE_NAMES
        return question


def _lists(listed: NameList, optimizer: OptimizerState) -> bool:
    """True if the list has the source's names, and not those of a target whose model names them otherwise."""
    return set(map(parameter_key, listed.lines)) <= {parameter.key for parameter in optimizer.parameters}

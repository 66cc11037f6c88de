"""Opens whatever a user passes as a source, and resolves its schedule."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from lrshim.checkpoint import assembly, contents
from lrshim.checkpoint.reader import CheckpointReader, no_scheduler
from lrshim.errors import CheckpointError, LrshimError, MissingFactError, OwnCodeError, about
from lrshim.formats.files import as_path
from lrshim.formats.plan import KeyPath
from lrshim.questions import Questions, SeveralQuestionsError
from lrshim.reading import adjust, live, resolve
from lrshim.reading.needs import USUAL_NEEDS, Needs
from lrshim.run import metadata
from lrshim.run.config import NO_CONFIG, TrainingConfig
from lrshim.run.facts import Fact
from lrshim.run.overrides import Overrides
from lrshim.run.saved_run import SavedRun, SchedulerEntry
from lrshim.schedule.state import STATE_FORMAT, State


class Source(NamedTuple):
    """An opened source, whose schedule is not resolved yet."""

    #: What the user passed, and how messages name it.
    given: Any
    label: str
    #: What the source holds. That is a State already for a table, for a stored State and for a sampled scheduler.
    content: SavedRun | State
    #: The launch from --config.
    config: TrainingConfig = NO_CONFIG
    checkpoint: CheckpointReader | None = None


def label_of(source: Any) -> str:
    if isinstance(source, (str, os.PathLike)):
        return os.fsdecode(source)
    if source is None:
        return "The run as described"
    return "The state dict" if isinstance(source, Mapping) else type(source).__name__


def read(source: Any, overrides: Overrides, needs: Needs = USUAL_NEEDS) -> State:
    return resolve_schedule(open_source(source, overrides), overrides, needs)


def read_to_carry(source: Any, overrides: Overrides) -> State:
    """Return a State whose batch size may be unknown, since a curve can be carried from samples to samples."""
    return read(source, overrides, Needs(counts_steps=False))


def open_source(source: Any, overrides: Overrides) -> Source:
    if isinstance(source, str) and "://" in source:
        source = as_path(source)  # refuses a URL with a password, before any message can repeat that
    config = _config_at(overrides.config, overrides)
    label = label_of(overrides.config if source is None else source)
    with about(label), explaining_variables(config):
        try:
            opened = _open(Source(source, label, SavedRun(label_of(source)), config), overrides)
        except OwnCodeError as error:
            return Source(source, label, _sampled(source, overrides, error))
        except CheckpointError:
            if not _is_a_launch(source, overrides):
                raise
        else:
            if not (_is_empty(opened.content) and _is_a_launch(source, overrides)):
                return opened
        return Source(None, label, SavedRun(label_of(None)), _config_at(source, overrides))


def open_checkpoint(path: Path, overrides: Overrides) -> Source:
    """Open a path that must be a checkpoint, and not a launch."""
    return _open(Source(path, str(path), SavedRun(str(path))), overrides)


def resolve_schedule(source: Source, overrides: Overrides, needs: Needs = USUAL_NEEDS) -> State:
    """Return the schedule from the source's next optimizer step on, or ask for every fact that this takes."""
    with about(source.label), explaining_variables(source.config):
        if isinstance(source.content, State):
            state = adjust.confirm(source.content, overrides, source.config)
        else:
            try:
                reading = resolve.resolve(source.content, overrides, source.config, needs)
                state = resolve.accept(reading, source.content.label)
            except OwnCodeError as error:
                state = adjust.with_counts(_sampled(source.given, overrides, error), overrides)
        questions = Questions()
        needs.check(state, overrides, questions)
        questions.ask()
        return adjust.from_here_on(state, overrides)


def _config_at(path: str | os.PathLike[str] | None, overrides: Overrides) -> TrainingConfig:
    if path is None:
        return NO_CONFIG
    from lrshim.launch.user_launch import UserLaunch

    return UserLaunch.from_path(as_path(path), overrides).read(overrides.for_the_source_launch())


def _open(source: Source, overrides: Overrides) -> Source:
    given = source.given
    if given is None:
        return source
    if isinstance(given, State):
        return source._replace(content=given)
    if not isinstance(given, (Mapping, str, os.PathLike)):
        return source._replace(content=live.read(given))
    if isinstance(given, Mapping):
        saved = _in_memory(given, overrides)
    elif (path := as_path(given)).suffix.lower() in (".csv", ".tsv"):
        from lrshim.reading import tables

        return source._replace(content=tables.of_file(path, overrides))
    else:
        from lrshim.checkpoint import finding

        checkpoint = finding.open_checkpoint(path, overrides)
        source, saved = source._replace(checkpoint=checkpoint), _from_checkpoint(checkpoint, overrides, source.config)
    state = saved.scheduler.state
    if state is None and saved.counter is None and overrides.step is None:
        described = "If the run saves none, describe it with --scheduler, --set, --step and --lr."
        raise no_scheduler(saved.label, " ".join([*saved.notes, described]))
    if state and state.get("format") == STATE_FORMAT:
        return source._replace(content=State.from_json(state), checkpoint=None)
    return source._replace(content=saved)


def _from_checkpoint(checkpoint: CheckpointReader, overrides: Overrides, config: TrainingConfig) -> SavedRun:
    saved, described = checkpoint.as_source(overrides), None
    if not saved.needs_its_log:
        return saved
    if overrides.config or overrides.scheduler or saved.config.scheduler.is_set:
        with suppress(MissingFactError):
            described = resolve.resolve(saved, overrides, config).state
    if overrides.config and not described:
        return saved  # resolving it will ask for what the config lacks
    return checkpoint.complete_from_log(saved, described, overrides)


def _in_memory(state: Mapping[Any, Any], overrides: Overrides) -> SavedRun:
    document = contents.InMemory(label_of(state), state)
    saved = assembly.from_file(contents.scan(document, KeyPath(Path()), overrides.steps_per_epoch))
    if saved.scheduler.state is None and saved.counter is None and _is_empty(saved):
        # A later stage refuses this as a scheduler's state, and says which keys it has.
        return saved._replace(scheduler=SchedulerEntry(state, metadata.metadata_of(state)))
    return saved


def _is_empty(content: SavedRun | State) -> bool:
    if isinstance(content, State):
        return False
    return not (content.scheduler.state or content.scheduler.groups) and content.config.is_empty


def _sampled(source: Any, overrides: Overrides, error: OwnCodeError) -> State:
    """Return the curve of a live scheduler that is the run's own code. For any other source, raise `error`."""
    from lrshim.reading import sampling

    if overrides.until is None or not sampling.can_be_sampled(source):
        raise error
    return sampling.state_of(source, overrides)


def _is_a_launch(source: Any, overrides: Overrides) -> bool:
    """True if a file that is no checkpoint is one that --config takes."""
    if overrides.config is not None or not (isinstance(source, (str, os.PathLike)) and os.path.isfile(source)):
        return False
    from lrshim.formats import configs
    from lrshim.launch import programs
    from lrshim.launch.user_launch import UserLaunch

    if Path(source).suffix.lower() in (*programs.SCRIPT_SUFFIXES, *configs.YAML_SUFFIXES):
        return True
    try:
        return UserLaunch.from_path(Path(source), overrides).is_recognised
    except LrshimError:
        return False


@contextmanager
def explaining_variables(config: TrainingConfig) -> Iterator[None]:
    """If a fact is asked for that the launch sets to something unreadable, such as a variable, say so."""
    try:
        yield
    except MissingFactError as error:
        for question in error.questions if isinstance(error, SeveralQuestionsError) else [error]:
            fact = getattr(config, question.fact, None)
            if isinstance(fact, Fact) and fact.question and fact.question not in (question, question.__cause__):
                question.add_fix(f"In the launch, {fact.question}.")
        raise

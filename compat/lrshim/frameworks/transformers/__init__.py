"""transformers' schedules, and Trainer with its arguments, its checkpoints and its log."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from lrshim.frameworks.transformers.launch_reader import LAUNCH
from lrshim.frameworks.transformers.schedulers import SCHEDULERS
from lrshim.run.framework import Framework, LogRow

if TYPE_CHECKING:
    from pathlib import Path

    from lrshim.optimizer.naming import Model
    from lrshim.run.checkpoint import Checkpoint
    from lrshim.run.receiver import Maker, Receiver
    from lrshim.run.store import Store

_GREEDY = "GreedyLR, driven by a metric"


def _layouts() -> tuple[type[Checkpoint], ...]:
    from lrshim.frameworks.transformers.checkpoint import Pretrained, Trainer

    return Trainer, Pretrained


def _receiver(checkpoint: Checkpoint, store: Store | None, to: str) -> Receiver | None:
    from lrshim.frameworks.transformers.receiver import in_place

    return in_place(checkpoint, store, to)


def _makers() -> dict[str, Maker]:
    from lrshim.frameworks.transformers.receiver import Plain, WithEngine, WithFsdp

    return {"": Plain.beside, "fsdp": WithFsdp.beside, "deepspeed": WithEngine.beside}


def _model_at(folder: Path, build: bool) -> Model | None:
    from lrshim.frameworks.transformers import model

    return model.at(folder, build)


def _read_log(text: str) -> Iterable[LogRow] | None:
    from lrshim.formats.files import parse_json
    from lrshim.frameworks.transformers.log import rows

    return rows(parse_json(text)) if text.lstrip().startswith("{") and '"log_history"' in text else None


FRAMEWORK = Framework(
    SCHEDULERS,
    (LAUNCH,),
    aliases=("hf", "huggingface", "trainer", "accelerate"),
    refused_names={
        **dict.fromkeys(
            ("reduce_lr_on_plateau", "get_reduce_on_plateau_schedule"), "ReduceLROnPlateau, driven by a metric"
        ),
        **dict.fromkeys(("greedy", "get_greedy_schedule"), _GREEDY),
        **dict.fromkeys(("adafactorschedule", "get_adafactor_schedule"), "Adafactor's, set by the optimizer"),
    },
    refused_keys={"num_good_epochs": _GREEDY},
    layouts=_layouts,
    receiver=_receiver,
    makers=_makers,
    model_at=_model_at,
    read_log=_read_log,
    log_file="trainer_state.json",
)

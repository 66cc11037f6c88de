"""Declares each optimizer whose state can be moved: its slots, how they follow a rearranged parameter, and its
settings.

The settings are spelled here as in a torch optimizer's group. A launcher's own spelling is in its framework's folder.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from lrshim.errors import CheckpointError
from lrshim.schedule.values import is_number

EXP_AVG, EXP_AVG_SQ, MOMENTUM_BUFFER, STEP = "exp_avg", "exp_avg_sq", "momentum_buffer", "step"
#: Where Transformer Engine's FusedAdam keeps a parameter's master weights.
MASTER = "master_param"
#: Muon's scale for a matrix: sqrt(max(1, rows / columns)), or sqrt(max(rows, columns)), which a transpose keeps.
ASPECT_RATIO, SPECTRAL = "shape_scaling", "spectral"
#: The split of a fused attention weight that Muon can have.
QKV = "the queries, the keys and the values"
USUAL_COEFFICIENTS = (3.4445, -4.775, 2.0315)
#: The factor of torch's `match_rms_adamw` over the spectral scale.
RMS_OF_ADAMW = 0.2


class Hyperparameters(NamedTuple):
    """The settings of one of Adam's groups, apart from its learning rate."""

    beta1: float
    beta2: float
    eps: float
    weight_decay: float


class AmsGradSettings(NamedTuple):
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    amsgrad: bool = True


class SgdSettings(NamedTuple):
    momentum: float
    weight_decay: float
    dampening: float = 0.0
    nesterov: bool = False


class LionSettings(NamedTuple):
    beta1: float
    beta2: float
    weight_decay: float


class AdafactorSettings(NamedTuple):
    eps: tuple[float, float]
    clip_threshold: float
    decay_rate: float
    beta1: float | None
    weight_decay: float
    scale_parameter: bool
    relative_step: bool
    warmup_init: bool


class TorchAdafactorSettings(NamedTuple):
    beta2_decay: float
    eps: tuple[float | None, float]
    d: float
    weight_decay: float


class MuonSettings(NamedTuple):
    """The defaults are those of the original Muon, which has no setting for them."""

    momentum: float
    weight_decay: float
    nesterov: bool = True
    #: The coefficients of every Newton-Schulz step, or the name of a list that has others for each step.
    ns_coefficients: tuple[float, ...] | str = USUAL_COEFFICIENTS
    ns_steps: int = 5
    scale: str = ASPECT_RATIO
    scale_factor: float = 1.0
    #: The pieces of a parameter that are orthogonalized apart, in words. "" if each parameter is one matrix.
    split: str = ""
    #: True if gradient clipping applies to the orthogonalized update, and not to the gradient.
    clips_the_update: bool = False


Settings = (
    Hyperparameters
    | AmsGradSettings
    | SgdSettings
    | LionSettings
    | AdafactorSettings
    | TorchAdafactorSettings
    | MuonSettings
)


class OptimizerKind(NamedTuple):
    name: str
    settings: Any
    #: The tensors that have the parameter's shape. Each follows any rearrangement of its parameter, element by element.
    slots: tuple[str, ...]
    #: The slots that average squared gradients. They are never negative, and are zero until the first step.
    second_moments: tuple[str, ...] = ()
    #: A matrix's row and column statistics, which it has in place of the first slot. They follow no rearrangement.
    factors: tuple[str, ...] = ()
    #: False if the update does not depend on the number of steps so far, which then need not be saved.
    counts_steps: bool = True
    #: Entries that a step sets before it reads them, or never reads.
    scratch: tuple[str, ...] = ()
    #: The other keys that torch's class needs in a loaded group.
    switches: tuple[tuple[str, Any], ...] = ()


_OF_TORCH = (("maximize", False), ("foreach", None))
_OF_SGD = (*_OF_TORCH, ("differentiable", False), ("fused", None))
_OF_ADAM = (("amsgrad", False), *_OF_TORCH, ("capturable", False), ("differentiable", False))
_LARGEST = "max_exp_avg_sq"

#: Adam and AdamW, which keep the same state.
ADAM_KIND = OptimizerKind("Adam", Hyperparameters, (EXP_AVG, EXP_AVG_SQ), (EXP_AVG_SQ,), switches=_OF_ADAM)
AMSGRAD = OptimizerKind(
    "AMSGrad", AmsGradSettings, (EXP_AVG, EXP_AVG_SQ, _LARGEST), (EXP_AVG_SQ, _LARGEST), switches=_OF_ADAM
)
SGD = OptimizerKind("SGD", SgdSettings, (MOMENTUM_BUFFER,), counts_steps=False, switches=_OF_SGD)
LION = OptimizerKind("Lion", LionSettings, (EXP_AVG,), counts_steps=False, scratch=(EXP_AVG_SQ,))
MUON = OptimizerKind("Muon", MuonSettings, (MOMENTUM_BUFFER,), counts_steps=False, switches=(("eps", 1e-7),))
#: The two Adafactors have different update rules, so neither takes the other's state.
ADAFACTOR = OptimizerKind(
    "Adafactor",
    AdafactorSettings,
    (EXP_AVG_SQ, EXP_AVG),
    (EXP_AVG_SQ,),
    factors=("exp_avg_sq_row", "exp_avg_sq_col"),
    scratch=("RMS",),
)
TORCH_ADAFACTOR = OptimizerKind(
    "torch's Adafactor",
    TorchAdafactorSettings,
    ("variance",),
    ("variance",),
    factors=("row_var", "col_var"),
    switches=_OF_TORCH,
)
KINDS = (ADAM_KIND, AMSGRAD, SGD, LION, MUON, ADAFACTOR, TORCH_ADAFACTOR)
#: The kinds whose update is made element by element, so that a shard of a parameter has a shard of its state.
ELEMENTWISE = (ADAM_KIND, AMSGRAD, SGD, LION)


def kind_with(settings: Settings) -> OptimizerKind:
    return next(kind for kind in KINDS if type(settings) is kind.settings)


def read_settings(kind: OptimizerKind, group: Mapping[str, Any], label: str) -> Settings:
    """Return the settings in one of a torch optimizer's groups."""
    values = {"weight_decay": 0.0, **kind.settings._field_defaults, **group}
    if isinstance(betas := group.get("betas"), (list, tuple)) and len(betas) == 2:
        values["beta1"], values["beta2"] = betas
    if kind is MUON and group.get("adjust_lr_fn") == "match_rms_adamw":
        values |= {"scale": SPECTRAL, "scale_factor": RMS_OF_ADAMW}
    fields = {}
    for name, annotation in kind.settings.__annotations__.items():
        value, is_a_float = values.get(name), getattr(annotation, "__forward_arg__", annotation) == "float"
        if name not in values or (is_a_float and not is_number(value)):
            raise CheckpointError(f"A group lacks {kind.name}'s {name}.", "Use a whole state_dict().", path=label)
        fields[name] = float(values[name]) if is_a_float else tuple(value) if isinstance(value, list) else value
    settings: Settings = kind.settings(**fields)
    return settings


def group_options(settings: Settings) -> dict[str, Any]:
    """Return settings under the keys that a torch optimizer's group has for them."""
    options = settings._asdict()
    if "beta2" in options:
        return {"betas": (options.pop("beta1"), options.pop("beta2")), **options}
    if isinstance(settings, MuonSettings):
        own = {name: options[name] for name in ("momentum", "weight_decay", "nesterov", "ns_coefficients", "ns_steps")}
        return {**own, "adjust_lr_fn": "match_rms_adamw" if settings.scale == SPECTRAL else None}
    return options


def numbers(settings: Settings) -> dict[str, float]:
    """Return the settings that are numbers, by their names."""
    return {name: value for name, value in settings._asdict().items() if type(value) in (int, float)}

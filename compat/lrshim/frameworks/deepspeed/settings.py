"""The settings that an engine trained with, from its saved config and its optimizer's own record."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from lrshim.errors import CheckpointError
from lrshim.formats.scalars import as_count
from lrshim.formats.torchfile.file import TorchFile
from lrshim.formats.torchfile.nodes import view
from lrshim.optimizer import recognition
from lrshim.optimizer.state import LossScale
from lrshim.schedule.values import is_number

#: Before this release, the engine removed `adam_w_mode` from the config that it later saved.
_KEEPS_ADAM_W_MODE = (0, 19, 1)
_MOVABLE = ("adam", "adamw", "fusedadam", "sgd", "lion", "muon")
#: From this release, a config without `gradient_clipping` clips at 1. Earlier ones do not clip.
_CLIPS_BY_DEFAULT = (0, 19, 3)


class SavedConfig(NamedTuple):
    values: Mapping[str, Any]
    #: The release that filled in the defaults. None if no engine saved the config, as in a stub that lrshim wrote.
    release: tuple[int, ...] | None

    @classmethod
    def of(cls, model: TorchFile) -> SavedConfig:
        top = view(model.root)
        values = view(model.plain(top.get("ds_config")))
        version = re.match(r"(\d{1,4})\.(\d{1,4})\.(\d{1,4})", str(top.get("ds_version")))
        return cls(values, tuple(map(int, version.groups())) if version and values and "buffer_names" in top else None)

    @property
    def offloads_the_optimizer(self) -> bool:
        zero = view(self.values.get("zero_optimization"))
        return bool(zero.get("cpu_offload")) or view(zero.get("offload_optimizer")).get("device") in ("cpu", "nvme")

    def require_movable(self, label: object) -> None:
        optimizer, zero = view(self.values.get("optimizer")), view(self.values.get("zero_optimization"))
        if "type" in optimizer and str(optimizer.get("type")).lower() not in _MOVABLE:
            raise recognition.not_movable(str(optimizer.get("type")), label)
        if zero.get("zenflow") is not None:
            raise recognition.not_movable("ZenFlow's selective Adam", label)
        if zero.get("stage") == 3 and view(zero.get("offload_optimizer")).get("device") == "nvme":
            raise CheckpointError(
                "The optimizer's state is in the swap files of NVMe offload. lrshim reads only state that the engine "
                "kept on the GPU or the CPU.",
                path=label,
            )

    @property
    def is_decoupled(self) -> bool | None:
        if not (optimizer := view(self.values.get("optimizer"))):
            return None
        if str(optimizer.get("type")).lower() == "adamw":
            return True
        if isinstance(mode := view(optimizer.get("params")).get("adam_w_mode"), bool):
            return mode
        return True if self.release and self.release >= _KEEPS_ADAM_W_MODE else None

    @property
    def precision(self) -> str | None:
        sections = {"bf16": "bf16", "bfloat16": "bf16", "fp16": "fp16"}
        if enabled := next((name for key, name in sections.items() if self._enabled(key) is True), None):
            return enabled
        if self._enabled("torch_autocast") is True:
            dtype = str(view(self.values["torch_autocast"]).get("dtype")).removeprefix("torch.")
            return {"bfloat16": "bf16", "bf16": "bf16", "float16": "fp16", "fp16": "fp16"}.get(dtype)
        is_open = any(self._enabled(key) for key in (*sections, "torch_autocast", "amp"))
        return "fp32" if self.release and not is_open else None

    def _enabled(self, section: str) -> Any:
        return view(self.values.get(section)).get("enabled")

    def clipping(self, wrapper: Mapping[Any, Any]) -> float | None:
        """`wrapper` is the state of the engine's optimizer wrapper. Its value replaces the config's on a load."""
        stated = (wrapper.get("clip_grad"), self.values.get("gradient_clipping"))
        if (clipping := next(filter(is_number, stated), None)) is not None:
            return float(clipping)
        if not self.release or "gradient_clipping" in self.values:
            return None
        return 1.0 if self.release >= _CLIPS_BY_DEFAULT else 0.0

    def loss_scale(self, file: TorchFile, wrapper: Mapping[Any, Any]) -> LossScale | None:
        """ZeRO saves its scaler as an object. The wrappers of stage 0 save the same fields among their own."""
        scaler = view(wrapper.get("loss_scaler")) or wrapper
        keys = ("cur_scale", "scale_window", "scale_factor", "cur_iter", "last_overflow_iter")
        scale, window, factor, iteration, overflowed = (file.plain(scaler.get(key)) for key in keys)
        if not is_number(scale) or self.precision in ("bf16", "fp32"):
            return None
        if wrapper.get("dynamic_loss_scale") is not True:
            return LossScale(float(scale), is_dynamic=False) if scale != 1 or self.precision == "fp16" else None
        window, factor = as_count(window), factor if is_number(factor) else None
        # The engine's count goes on past each growth of the scale, where the other scalers' starts again.
        clean = as_count(iteration - overflowed - 1) if is_number(iteration) and is_number(overflowed) else None
        count = clean % window if clean and window else 0
        return LossScale(float(scale), True, window, factor, 1 / factor if factor else None, count)

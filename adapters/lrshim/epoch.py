"""Drop-in replacements for the MAE-style `LinearScheduler` and its step drivers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lrshim._adapter.base import Adapter
from lrshim._adapter.groups import Group, set_value
from lrshim.errors import warn
from lrshim.frameworks.epoch import schedulers as formulas
from lrshim.schedule.values import plain

__all__ = ["LinearScheduler", "Scheduler", "Scheduler_fsdp", "get_grad_norm_"]


class LinearScheduler(Adapter):
    """A linear warm-up and decay over fractional epochs, from `args.lr` to `args.min_lr`.

    Unlike the original it has a state: its settings, and the epoch that it was last given.
    """

    _scheduler = formulas.LINEAR
    _curve_attributes = frozenset(formulas.SETTINGS)
    _hooks = ("lr_schedule",)

    epoch: float = 0
    #: The optimizer that `lr_schedule` was last given, or the one that this scheduler's driver holds.
    optimizer: Any = None

    def __init__(self, args: Any) -> None:
        for name in formulas.SETTINGS:
            setattr(self, name, getattr(args, name))

    def lr_schedule(self, optimizer: Any, epoch: float) -> float:
        """Give each group the learning rate at `epoch`, times its `lr_scale`. Return the unscaled learning rate."""
        attributes = self.__dict__
        attributes["optimizer"], attributes["epoch"] = optimizer, epoch
        if self._carried:
            return self._apply_carried_curve(epoch)[0]
        lr = (self._cache or self._build_curve()).at(epoch)
        for group in optimizer.param_groups if optimizer else ():
            if type(group.get("lr")) is float and "lr_scale" not in group:
                group["lr"] = lr
            else:
                set_value(group, "lr", lr * group.get("lr_scale", 1))
        return lr

    def __getstate__(self) -> dict[str, Any]:
        # The original holds no optimizer, so a pickle of the scheduler must not include one.
        return {name: value for name, value in super().__getstate__().items() if name != "optimizer"}

    def _param_groups(self) -> list[Group]:
        return self.optimizer.param_groups if self.optimizer else []

    def _counter(self) -> float:
        return self.epoch

    def _move_to(self, counter: float) -> None:
        if self.optimizer:
            self.lr_schedule(self.optimizer, counter)
        else:
            self.epoch, self._followed = counter, True

    def _group_options(self) -> list[dict[str, Any]]:
        groups = [{"lr_scale": plain(group.get("lr_scale", 1))} for group in self._param_groups()]
        return groups if any(group["lr_scale"] != 1 for group in groups) else []

    def _native_state(self) -> dict[str, Any]:
        return {**self._settings(), "epoch": plain(self.epoch)}


class _Driver:
    """The base of the two drivers, which step the optimizer and then set the next step's learning rate."""

    def _attach(self, model: Any, optim: Any, lr_scheduler: Any) -> None:
        self.model, self.optim, self.scheduler = model, optim, lr_scheduler
        if isinstance(lr_scheduler, LinearScheduler):
            lr_scheduler.optimizer = optim
            if lr_scheduler._carried or lr_scheduler.epoch:
                lr_scheduler._move_to(lr_scheduler.epoch)

    def zero_grad(self) -> None:
        self.optim.zero_grad()

    def state_dict(self) -> dict[str, Any]:
        """Return the state dict of the learning-rate scheduler."""
        return self.scheduler.state_dict()  # type: ignore[no-any-return]

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.scheduler.load_state_dict(state_dict)

    def _schedule(self, epoch: float, updated: bool) -> Any:
        """Set and return the next learning rate. `updated` is True if the optimizer has just taken a step."""
        if carried := getattr(self.scheduler, "_carried", None):
            # Loops differ by one step in the epoch that they pass, so a carried curve counts optimizer steps.
            done = carried.clock.steps_between(carried.origin, self.scheduler.epoch)
            epoch = carried.clock.advance(carried.origin, done + updated)
        return self.scheduler.lr_schedule(self.optim, epoch)


class Scheduler(_Driver):
    """Drives an optimizer through a GradScaler."""

    def __init__(self, model: Any, optim: Any, loss_scaler: Any, lr_scheduler: Any) -> None:
        self.scaler = loss_scaler
        self._attach(model, optim, lr_scheduler)

    def loss_scale(self, loss: Any) -> Any:
        return self.scaler.scale(loss)

    def loss_scale_and_backward(self, loss: Any, create_graph: bool = False) -> None:
        self.loss_scale(loss).backward(create_graph=create_graph)

    def step_and_lr_schedule(self, epoch: float, clip_grad: float | None = None, update_grad: bool = True) -> Any:
        """Step the optimizer, unless gradients are still accumulating, and return the next learning rate."""
        return self._schedule(epoch, bool(update_grad) and self._update(clip_grad))

    def _update(self, clip_grad: float | None) -> bool:
        """Step the optimizer through the scaler. Return False if a curve is carried and the step was skipped."""
        import torch

        scaler, carrying = self.scaler, getattr(self.scheduler, "_carried", None)
        scale = scaler.get_scale() if carrying else 0
        scaler.unscale_(self.optim)
        if clip_grad is not None:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), clip_grad)
        scaler.step(self.optim)
        scaler.update()
        return not carrying or scaler.get_scale() >= scale


class Scheduler_fsdp(_Driver):
    """Drives an optimizer with no loss scaling and, like the original, no clipping."""

    _warned = False

    def __init__(self, model: Any, optim: Any, lr_scheduler: Any) -> None:
        self._attach(model, optim, lr_scheduler)

    def loss_scale_and_backward(self, loss: Any, create_graph: bool = False) -> None:
        loss.backward(create_graph=create_graph)

    def step_and_lr_schedule(self, epoch: float, clip_grad: float | None = None, update_grad: bool = True) -> Any:
        """Step the optimizer, unless gradients are still accumulating, and return the next learning rate."""
        if clip_grad is not None and not self._warned:
            self._warned = True
            warn("Scheduler_fsdp ignores clip_grad. To clip, call the FSDP model's clip_grad_norm_ before this step.")
        if update_grad:
            self.optim.step()
        return self._schedule(epoch, bool(update_grad))


def get_grad_norm_(parameters: Any, norm_type: float = 2.0) -> Any:
    """Return the norm of all the parameters' gradients, taken as one vector, or 0 if there are none."""
    import torch

    several = [parameters] if torch.is_tensor(parameters) else parameters
    gradients = [parameter.grad.detach() for parameter in several if parameter.grad is not None]
    if not gradients:
        return torch.zeros(())
    norms = [torch.linalg.vector_norm(gradient, float(norm_type)).to(gradients[0].device) for gradient in gradients]
    return torch.linalg.vector_norm(torch.stack(norms), float(norm_type))

"""Stand-ins for the parts of CUDA that both frameworks use. They change torch for the whole process."""

import contextlib
import types

import torch

#: On a machine with a GPU, `python -m loops.server` can run the frameworks as they are.
HAS_GPU = torch.cuda.is_available()


class Inert:
    """A stream or an event."""

    def __init__(self, *args, **kwargs):
        pass

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Inert if name == "record_event" else nothing


def nothing(*args, **kwargs):
    return 0


def _on_cpu(value):
    is_cuda = isinstance(value, (str, torch.device)) and str(value).startswith("cuda")
    return "cpu" if is_cuda else value


class _OnCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = {name: _on_cpu(value) for name, value in (kwargs or {}).items() if name != "pin_memory"}
        if func is torch.device and args and _on_cpu(args[0]) == "cpu":
            args = ["cpu"]
        if func is torch.Tensor.to:
            args = [_on_cpu(value) for value in args]
        return func(*args, **kwargs)


def install():
    cuda = torch.cuda
    cuda.Stream = cuda.Event = cuda.current_stream = cuda.default_stream = Inert
    cuda.stream = lambda stream: contextlib.nullcontext()
    cuda.synchronize = cuda.set_device = torch.Tensor.record_stream = nothing
    cuda.current_device = lambda: "cpu"
    cuda.manual_seed = torch.default_generator.manual_seed
    cuda.get_rng_state = cuda.random.get_rng_state = lambda *args, **kwargs: torch.get_rng_state()
    cuda.set_rng_state = lambda state, *args, **kwargs: torch.set_rng_state(state)
    torch.Tensor.cuda = torch.Tensor.pin_memory = lambda self, *args, **kwargs: self
    _OnCpu().__enter__()


def torch_with_devices_on_the_cpu():
    """For one module's `torch`: device("cuda", "cpu") fails before any function mode sees it."""
    return types.SimpleNamespace(**{**vars(torch), "device": lambda *args: torch.device("cpu")})

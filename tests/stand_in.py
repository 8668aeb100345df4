"""A stand-in GPU, "cuda" or "mps", for machines that have none.

Every tensor stays on the CPU. One counts as on the GPU if its storage carries a mark, so views, `.data` and autograd
need no help. A function mode reports that device, passes the mark from inputs to outputs, and refuses what a GPU
refuses: mixed devices, NumPy, a CPU generator and, as "mps", float64. CUDA's autocast is imitated, and the gradient
scaler and optimizers are torch's own. Kernels, their rounding and the limits of memory are not imitated.

`python tests/stand_in.py KIND JOBS.json OUTCOMES.json` runs `{name: [module, *arguments]}` on it, in one process.
"""

import contextlib
import importlib
import io
import json
import sys
import traceback
from pathlib import Path

import pytest
import torch
from shortcuts import take_shortcuts
from torch import Tensor
from torch.overrides import TorchFunctionMode

CPU = torch.device("cpu")
UNTOUCHED = {"device", "_parse_to", "__set__", "_has_compatible_shallow_copy_type", "copy_", "__reduce_ex__"}
MAY_MIX = {"__getitem__", "__setitem__", "expand_as", "view_as", "reshape_as", "grad", "backward"}
IN_HALF = {"conv2d", "linear", "matmul", "__matmul__"}
IN_SINGLE = {"cross_entropy", "binary_cross_entropy_with_logits", "softmax", "log_softmax", "sum", "exp", "log"}


def tensors_in(value):
    if isinstance(value, Tensor):
        return [value] if torch._C._has_storage(value) else []
    if isinstance(value, dict):
        value = list(value.values())
    return [tensor for item in value for tensor in tensors_in(item)] if isinstance(value, list | tuple) else []


def is_marked(tensor):
    return torch._C._has_storage(tensor) and hasattr(tensor.untyped_storage(), "on_gpu")


class StandIn(TorchFunctionMode):
    def __init__(self, kind):
        super().__init__()
        self.device = torch.device(kind, 0)
        self.convolutions = dict.fromkeys(["cpu", "float32", "float16", "tf32"], 0)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name in UNTOUCHED:
            return func(*args, **kwargs)
        if name == "__get__" and is_marked(args[0]):
            answers = {"device": self.device, "is_cpu": False, f"is_{self.device.type}": True}
            attribute = getattr(func.__self__, "__name__", "")
            if attribute in answers:
                return answers[attribute]
        if name in ("to", "cpu", "cuda", "type_as"):
            return self.move(name, *args, **kwargs)

        inputs = tensors_in([args, kwargs])
        on_cpu = [tensor for tensor in inputs if not is_marked(tensor)]
        if kwargs.get("device") is not None:
            return self.create(func, args, kwargs)
        if len(on_cpu) == len(inputs):
            if name == "conv2d":
                self.convolutions["cpu"] += 1
            return func(*args, **kwargs)

        self.check(name, args, kwargs, on_cpu)
        result = self.compute(name, func, args, kwargs)
        borrowed = [tensor.untyped_storage() for tensor in on_cpu]
        for tensor in tensors_in(result):
            if not any(tensor.untyped_storage() is storage for storage in borrowed):
                self.mark(tensor)
        return result

    def mark(self, tensor):
        if tensor.dtype == torch.float64 and self.device.type == "mps":
            raise TypeError(
                "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64."
            )
        tensor.untyped_storage().on_gpu = True
        return tensor

    def move(self, name, tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], Tensor):
            args = (self.device if is_marked(args[0]) else args[0].device, args[0].dtype, *args[1:])
        elif name != "to":
            args = (name,)
        device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
        to_gpu = is_marked(tensor) if device is None else device.type == self.device.type
        moved = tensor.to(
            device=CPU if to_gpu else device,
            dtype=dtype,
            copy=copy or to_gpu != is_marked(tensor),
            memory_format=layout or torch.preserve_format,
        )
        return self.mark(moved) if to_gpu else moved

    def create(self, func, args, kwargs):
        """A call that names its device, such as `torch.zeros` or `torch.as_tensor`."""
        to_gpu = torch.device(kwargs["device"]).type == self.device.type
        if to_gpu:
            self.check_generator(kwargs)
        result = func(*args, **kwargs | {"device": CPU}) if to_gpu else func(*args, **kwargs)
        if not to_gpu:
            return result.clone() if is_marked(result) else result
        return result if is_marked(result) else self.mark(result.clone())

    def check(self, name, args, kwargs, on_cpu):
        if name in ("numpy", "__array__"):
            raise TypeError(f"can't convert {self.device} device type tensor to numpy. Use Tensor.cpu() first.")
        self.check_generator(kwargs)
        first_is_on_cpu = bool(args) and isinstance(args[0], Tensor) and not is_marked(args[0])
        in_place = name.endswith("_") and not name.endswith("__")
        if name in MAY_MIX:
            is_mixed = name == "__getitem__" and first_is_on_cpu
        else:  # a scalar on the CPU may be read
            is_mixed = any(tensor.ndim for tensor in on_cpu) or (in_place and first_is_on_cpu)
        if is_mixed:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {self.device} and cpu")

    def check_generator(self, kwargs):
        if kwargs.get("generator") is not None:
            raise RuntimeError(f"Expected a '{self.device.type}' device type for generator but found 'cpu'")

    def compute(self, name, func, args, kwargs):
        mixed_precision = torch.is_autocast_enabled("cuda")
        if name == "conv2d":
            full = "tf32" if self.device.type == "cuda" and torch.backends.cudnn.conv.fp32_precision != "ieee" else None
            self.convolutions["float16" if mixed_precision else full or "float32"] += 1
        if not mixed_precision or name not in IN_HALF | IN_SINGLE:
            return func(*args, **kwargs)
        # Products add up in float32 and are rounded once, as on tensor cores.
        widened = [arg.float() if isinstance(arg, Tensor) and arg.dtype == torch.half else arg for arg in args]
        result = func(*widened, **kwargs)
        return result.half() if name in IN_HALF else result


def install(kind):
    """For the rest of this process."""
    mode = StandIn(kind)
    if kind == "mps":
        torch.backends.mps.is_available = lambda: True
    else:
        torch.cuda.is_available = lambda: True
        torch.cuda.device_count = lambda: 1
        torch.cuda.current_device = lambda: 0
        torch.cuda.is_current_stream_capturing = lambda: False
        torch.accelerator.current_accelerator = lambda *_, **__: None  # optimizers would ask it for its stream
        for name in ("set_device", "get_rng_state", "set_rng_state"):
            setattr(torch.cuda, name, lambda *_: None)
    # A saved tensor names its device, so that loading it without a `map_location` fails where there is no GPU.
    torch.serialization.register_package(
        0, lambda storage: str(mode.device) if hasattr(storage, "on_gpu") else None, lambda *_: None
    )
    return mode.__enter__()


def run_job(mode, module, *arguments):
    output, failure = io.StringIO(), ""
    mode.convolutions = dict.fromkeys(mode.convolutions, 0)
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        try:
            module, _, function = module.partition(":")
            getattr(importlib.import_module(module), function or "main")(list(arguments))
        except SystemExit as stop:
            if stop.code != 1:  # which is a verdict on the model or the data, not a fault
                failure = traceback.format_exc()
        except (Exception, pytest.fail.Exception):
            failure = traceback.format_exc()
    return {"output": output.getvalue(), "failure": failure, "convolutions": mode.convolutions}


if __name__ == "__main__":
    kind, jobs, outcomes = sys.argv[1:]
    take_shortcuts(pytest.MonkeyPatch())
    mode = install(kind)
    done = {name: run_job(mode, *job) for name, job in json.loads(Path(jobs).read_text()).items()}
    Path(outcomes).write_text(json.dumps(done))

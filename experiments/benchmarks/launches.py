"""What a default query would ask of a GPU, counted on the CPU: kernel launches, their sizes, and waits for the host."""

import statistics
from contextlib import nullcontext
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import pa_sim as pa
from experiments.benchmarks.timing import heading, row
from experiments.known import KNOWN, REALISTIC
from pa_sim.inference.effort import GPU_UNITS, Effort

MODELS = ("nonlinear", "obesity", "normal20", "gamma10", "clinic", "flares")
GPU_NUMBERS = 2**28  # a sixteenth of 32 GB
PRETEND = torch.device("cpu", 1)
READS = ("__bool__", "__int__", "__float__", "__index__", "item", "tolist")


class PretendDevice(TorchFunctionMode):
    """Plays a second device on the CPU: it tags tensors, and fails as CUDA would where two devices meet.

    The host `waits` whenever it reads the device's data, be it only for the shape of a result. `uploads` are copies
    the other way, which hold the host up too unless they are `non_blocking`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.calls = self.waits = self.uploads = 0
        self.launches: list[int] = []  # the elements of the largest tensor in each kernel or copy

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), function.__name__
        tensors = _tensors(args, kwargs)
        there = any(hasattr(tensor, "pretend") for tensor in tensors)
        if name == "__get__" and function.__self__.__name__ in ("device", "is_cuda"):
            return there if function.__self__.__name__ == "is_cuda" else PRETEND if there else torch.device("cpu")
        named = [kwargs["device"]] if "device" in kwargs else list(args[1:2]) if name == "to" else []
        if named and isinstance(named[0], str | torch.device):
            there = torch.device(named[0]) == PRETEND
        elif name == "cpu":
            there = False
        elif there:
            assert name not in ("numpy", "__array__"), "a tensor went to NumPy without .cpu()"
            local = [tensor for tensor in tensors if not hasattr(tensor, "pretend") and tensor.ndim]
            local = [tensor for tensor in local if not torch._C._functorch.is_batchedtensor(tensor)]
            indexing = name in ("__getitem__", "__setitem__") and hasattr(args[0], "pretend")
            assert indexing or not local, f"{name} was given a tensor on the CPU"
            self.calls += 1
            self.waits += name in READS
            index = args[1] if indexing and isinstance(args[1], tuple) else args[1 : 1 + indexing]
            self.uploads += bool(local) + any(isinstance(part, list | np.ndarray) for part in index)
        is_made = name in ("tensor", "as_tensor", "new_tensor") and not hasattr(args[name == "new_tensor"], "pretend")
        if (name in ("to", "cpu") and there != hasattr(args[0], "pretend")) or (there and is_made):
            result = function(*args, **kwargs).clone()
            self.waits += not there
            self.uploads += there and not kwargs.get("non_blocking")
            self.launches.append(result.numel())
        else:
            with _Kernels(self) if there and name not in READS else nullcontext():
                result = function(*args, **kwargs)
        for tensor in _tensors(result) if there else ():
            tensor.pretend = True  # type: ignore[attr-defined]
        return result


class _Kernels(TorchDispatchMode):
    """Counts the ATen operations that one call comes to. Views and bare allocations launch nothing."""

    def __init__(self, device: PretendDevice) -> None:
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **(kwargs or {})), function.overloadpacket.__name__
        if name in ("index", "index_put_"):
            waits = any(index.dtype is torch.bool for index in _tensors(args[1]))
        elif name == "repeat_interleave":
            waits = "output_size" not in (kwargs or {})
        else:
            tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
            waits = name == "_linalg_check_errors" or not tags.isdisjoint(function.tags)
        self.device.waits += waits
        is_free = function.is_view or "empty" in name or name in ("_unsafe_view", "scalar_tensor")
        if not is_free and (size := max((tensor.numel() for tensor in _tensors(args, result)), default=0)):
            self.device.launches.append(size)
        return result


def _tensors(*trees: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


def main() -> None:
    heading("Model", "Launches", "Median elements", "Waits for the host", "Blocking uploads")
    for name in MODELS:
        case = (KNOWN | REALISTIC)[name]
        chunk = mock.patch.object(Effort, "chunk", lambda effort, width: min(GPU_UNITS, GPU_NUMBERS // width))
        with chunk, PretendDevice() as device:
            pa.spurious(case.model, case.treatment, case.outcome, case.x, seed=0, device=PRETEND, progress=False)
        median = statistics.median(device.launches)
        row(f"`{name}`", f"{len(device.launches):,}", f"{median:,.0f}", device.waits, device.uploads)


if __name__ == "__main__":
    main()

"""Choose between a Triton kernel and its PyTorch reference."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor


def _no_jit(function: Callable[..., Any] | None = None, **options: object) -> Callable[..., Any]:
    """Stands in for `triton.jit`, with or without arguments."""
    return _no_jit if function is None else function


try:
    import triton
    import triton.language as tl
    from triton.errors import TritonError

    HAS_TRITON = True
except ImportError:  # macOS and Windows: the kernels are defined, and never launched
    triton = SimpleNamespace(jit=_no_jit)
    tl = None
    TritonError = RuntimeError
    HAS_TRITON = False

__all__ = [
    "HAS_TRITON",
    "PTX",
    "Kernel",
    "Operation",
    "await_inputs",
    "capability",
    "ceil_div",
    "dense_tokens",
    "dot_precision",
    "early_launch",
    "log",
    "next_power_of_2",
    "tl",
    "triton",
    "wants_reference",
]

P = ParamSpec("P")
R = TypeVar("R")
log = logging.getLogger("rmkit.kernels")
PTX = os.environ.get("TRITON_INTERPRET") != "1" and not torch.version.hip  # NVIDIA's instructions may be used


class _NoBackwardContext:
    """Stands in for autograd's context where there will be no backward."""

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        pass

    def set_materialize_grads(self, value: bool) -> None:
        pass


class Operation(torch.autograd.Function):
    """An autograd function that is cheap to call without gradients."""

    @classmethod
    def run(cls, *args: object) -> Any:
        """`apply`, without its bookkeeping when gradients are off: that costs the host as much as a kernel launch."""
        if torch.is_grad_enabled():
            return cls.apply(*args)
        return cls.forward(_NoBackwardContext(), *args)


@cache
def capability(device: torch.device) -> tuple[int, int]:
    """A GPU's compute capability; (0, 0) for a CPU."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)


def early_launch(x: Tensor) -> dict[str, bool]:
    """Launch options with which a kernel starts while the one before it ends, on Hopper and later.

    A decoding step is hundreds of kernels of a few microseconds each. The kernel must begin with `await_inputs`.
    """
    if PTX and capability(x.device) >= (9, 0):
        return {"EARLY": True, "launch_pdl": True}
    return {"EARLY": False}


@triton.jit
def await_inputs(EARLY: tl.constexpr):
    """Wait until the kernel before has ended, and let the next one start. See `early_launch`."""
    if EARLY:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


def wants_reference() -> bool:
    """Whether the user has turned every fast kernel off."""
    return os.environ.get("RMKIT_KERNELS") == "reference"


class Kernel(Generic[P, R]):
    """One operation in two forms. The first argument is a tensor, and its device decides which form runs.

    `RMKIT_KERNELS=reference` turns Triton off; `RMKIT_KERNELS=triton` forces it, for the interpreter on a CPU.
    """

    def __init__(self, fast: Callable[P, R], reference: Callable[P, R], *, tensor_cores: bool = False) -> None:
        self.fast = fast
        self.reference = reference
        self._needs_tensor_cores = tensor_cores
        self._failed = False

    def serves(self, tensor: Any) -> bool:
        """Whether the fast form would run on this tensor."""
        if not HAS_TRITON or self._failed or wants_reference():
            return False
        if os.environ.get("RMKIT_KERNELS") == "triton":
            return True
        # Triton has no tensor-core product before Ampere, where PyTorch's own attention is faster.
        return tensor.is_cuda and not (self._needs_tensor_cores and capability(tensor.device) < (8, 0))

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if self.serves(args[0]):
            try:
                return self.fast(*args, **kwargs)
            except TritonError as error:
                self._failed = True
                log.warning("The %s kernel cannot run here, so PyTorch does its work: %s", self.fast.__module__, error)
        return self.reference(*args, **kwargs)


def dot_precision(dtype: torch.dtype) -> str:
    """Triton multiplies fp32 as tf32 unless told otherwise; the setting means nothing to 16-bit operands."""
    return "ieee" if dtype == torch.float32 else "tf32"


def ceil_div(count: int, size: int) -> int:
    """How many blocks of `size` cover `count`."""
    return (count + size - 1) // size


def next_power_of_2(size: int) -> int:
    """The least power of two that is at least `size`, as Triton's block shapes must be."""
    return 1 << (size - 1).bit_length()


def dense_tokens(x: Tensor) -> Tensor:
    """Kernels take any stride between tokens, so a slice of a joined projection needs no copy."""
    is_dense = x.stride(-1) == 1 and (x.ndim == 2 or x.stride(1) == x.shape[2])
    return x if is_dense else x.contiguous()

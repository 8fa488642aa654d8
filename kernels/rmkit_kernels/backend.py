"""Choose between a Triton kernel and its PyTorch reference."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any, Generic, ParamSpec, TypeVar

import torch

try:
    import triton
    import triton.language as tl
    from triton.errors import TritonError

    HAS_TRITON = True
except ImportError:  # macOS and Windows: the kernels are defined, and never launched
    triton = SimpleNamespace(jit=lambda function=None, **_: function or (lambda inner: inner))
    tl, TritonError, HAS_TRITON = None, RuntimeError, False

__all__ = ["HAS_TRITON", "Kernel", "Operation", "dot_precision", "tl", "triton"]

P = ParamSpec("P")
R = TypeVar("R")
log = logging.getLogger("rmkit.kernels")


class _Unrecorded:
    """Stands in for autograd's context where there will be no backward."""

    def save_for_backward(self, *_: Any) -> None:
        pass

    set_materialize_grads = save_for_backward


class Operation(torch.autograd.Function):
    @classmethod
    def run(cls, *args: Any) -> Any:
        """`apply`, less its bookkeeping when gradients are off: that costs the host as much as a launch."""
        return cls.apply(*args) if torch.is_grad_enabled() else cls.forward(_Unrecorded(), *args)


@cache
def _before_ampere(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) < (8, 0)


class Kernel(Generic[P, R]):
    """One operation in two forms. The first argument is a tensor, and its device decides which form runs.

    `RMKIT_KERNELS=reference` turns Triton off; `RMKIT_KERNELS=triton` forces it, for the interpreter on a CPU.
    """

    def __init__(self, fast: Callable[P, R], reference: Callable[P, R], *, tensor_cores: bool = False) -> None:
        self.fast, self.reference = fast, reference
        self._tensor_cores = tensor_cores
        self._failed = False

    def serves(self, tensor: Any) -> bool:
        wanted = os.environ.get("RMKIT_KERNELS")
        if not HAS_TRITON or self._failed or wanted == "reference":
            return False
        if wanted == "triton":
            return True
        # Triton has no tensor-core product before Ampere, where PyTorch's own attention is faster.
        return tensor.is_cuda and not (self._tensor_cores and _before_ampere(tensor.device))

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

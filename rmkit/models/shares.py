"""Load a model of which this process will hold some rows of each large matrix, without reading the rest.

transformers builds the model on the meta device, and gives each parameter a view of its mapped file. Left uncast, that
costs nothing. The layers' matrices are then set aside, so that the usual steps of loading can run on what remains.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from accelerate.utils import patch_environment
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from rmkit.errors import InputError
from rmkit.models.internals import Network, layer_class_names, own_weight, unwrap
from rmkit.models.stored_tensors import unmap
from rmkit.models.token_rows import embedding_tables

REWRITES_BASE = (
    "This adapter reads or rewrites its base when it is loaded, as PiSSA does, so it cannot be sharded. "
    "Merge it into its base first, or drop --shard."
)


def layers_of(model: Network) -> list[nn.Module]:
    """The outermost of the blocks that transformers keeps on one device, apart from any around the embeddings."""
    inner = unwrap(model)
    classes = layer_class_names(inner)
    embeddings = inner.get_input_embeddings()

    def within(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            if type(child).__name__ in classes and embeddings not in child.modules():
                yield child
            else:
                yield from within(child)

    layers = list(dict.fromkeys(within(inner)))
    if not layers:
        raise InputError(f"{type(inner).__name__} does not name its layers, so it cannot be sharded. Drop --shard.")
    return layers


def own_rows(tensor: Tensor, rank: int, size: int) -> Tensor:
    """A view of the rows that FSDP gives to this process. The last ones may get fewer, or none."""
    count = -(-len(tensor) // size)
    return tensor[rank * count : (rank + 1) * count]


def _is_matrix(tensor: Tensor) -> bool:
    return tensor.ndim > 1 and tensor.is_floating_point() and not tensor.is_meta


def _placeholder(like: Tensor, dtype: torch.dtype) -> Tensor:
    """It takes no memory, and spoils whatever is computed from it."""
    return torch.full((), torch.nan, dtype=dtype).expand(like.shape)


def _is_placeholder(tensor: Tensor) -> bool:
    return not any(tensor.stride())


class _Uncast(TorchFunctionMode):
    """Skips the cast of each stored matrix to the model's precision, which would read all of it."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype
        self.kept_wider: set[int] = set()  # the addresses of matrices that their model wants in another precision

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if function is not Tensor.to or kwargs.keys() != {"device", "dtype"} or not _is_matrix(args[0]):
            return function(*args, **kwargs)
        if kwargs["dtype"] == self._dtype:
            return args[0]
        cast = function(*args, **kwargs)
        self.kept_wider.add(cast.data_ptr())
        return cast


class Shares:
    """The values of a model's large matrices, while its parameters hold placeholders."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank = rank
        self._size = size
        self._mapped: dict[Tensor, Tensor] = {}  # by parameter: all its rows, still in the file
        self._rows: dict[Tensor, Tensor] = {}  # by parameter: this process's rows, in memory

    def __contains__(self, parameter: Tensor) -> bool:
        return parameter in self._mapped or parameter in self._rows

    def load(self, from_pretrained: Callable[[], tuple[Network, Any]], dtype: torch.dtype) -> tuple[Network, Any]:
        """Call `from_pretrained`, which loads onto the CPU in `dtype`, and set the layers' matrices aside."""
        uncast = _Uncast(dtype)

        def cut_experts(module: nn.Module, name: str, parameter: Tensor | None) -> None:
            """Most files hold each expert apart, so transformers has just stacked these in memory."""
            is_stack = parameter is not None and parameter.ndim == 3 and "expert" in type(module).__name__.lower()
            if parameter is not None and is_stack and _is_matrix(parameter) and parameter not in self:
                self._keep_rows(parameter, dtype)

        one_at_a_time = patch_environment(hf_deactivate_async_load=1)  # `uncast` does not reach other threads
        with one_at_a_time, uncast, register_module_parameter_registration_hook(cut_experts):
            model, info = from_pretrained()
        in_layers = {parameter for layer in layers_of(model) for parameter in layer.parameters()}
        for parameter in model.parameters():
            if parameter in self or not _is_matrix(parameter):
                continue
            wanted = parameter.dtype if parameter.data_ptr() in uncast.kept_wider else dtype
            stored = parameter.data
            if parameter in in_layers:
                self._mapped[parameter] = stored
                parameter.data = _placeholder(stored, wanted)
            elif stored.dtype != wanted:
                parameter.data = stored.to(wanted)
                unmap(stored)
        return model, info

    def _keep_rows(self, parameter: Tensor, dtype: torch.dtype) -> None:
        whole = parameter.data
        self._rows[parameter] = own_rows(whole, self._rank, self._size).to(dtype, copy=True)
        parameter.data = _placeholder(whole, dtype)
        unmap(whole)

    def set_tables_aside(self, model: Network) -> None:
        """Keep only this process's rows of the token tables, unless the adapter changes one. Nothing can read them."""
        tables = embedding_tables(unwrap(model)).values()
        if not any(list(table.children()) for table in tables):
            for weight in {own_weight(table) for table in tables}:
                self._keep_rows(weight, weight.dtype)

    def merge_adapter(self, model: Network) -> None:
        """Add the adapter into the matrices that are set aside, one of them at a time."""
        for layer in model.modules():
            if not isinstance(layer, BaseTunerLayer):
                continue
            parameters = [parameter for parameter in layer.get_base_layer().parameters() if parameter in self]
            if not parameters:
                continue
            for parameter in parameters:
                whole = torch.zeros(parameter.shape, dtype=parameter.dtype)
                if parameter in self._mapped:  # DoRA needs every row
                    stored = self._mapped.pop(parameter)
                    whole.copy_(stored)
                    unmap(stored)
                else:
                    own_rows(whole, self._rank, self._size).copy_(self._rows[parameter])
                parameter.data = whole
            layer.merge()
            for parameter in parameters:
                self._keep_rows(parameter, parameter.dtype)

    def take(self, parameter: Tensor) -> Tensor:
        """This process's rows of a matrix, which are then forgotten here."""
        if parameter not in self:
            return own_rows(parameter.data, self._rank, self._size)
        if not _is_placeholder(parameter):
            raise InputError(REWRITES_BASE)
        if parameter in self._rows:
            return self._rows.pop(parameter)
        return own_rows(self._mapped.pop(parameter), self._rank, self._size)

"""Split a model between processes with FSDP2, each reading only its own rows.

The layers' matrices and the token tables are sharded. What is small stays whole on every process: adapters, norms,
biases and score heads. So under LoRA, all that trains is swapped, saved and published as it is without sharding.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from rmkit.distributed.processes import WITH_GRADIENTS, World, start_process_group
from rmkit.distributed.shards import Unsharded
from rmkit.errors import InputError
from rmkit.hardware import Hardware
from rmkit.models.internals import Network, own_weight, unwrap
from rmkit.models.loading import CPU, load_model
from rmkit.models.pretrained import Pretrained
from rmkit.models.quantised import stored_quantisation
from rmkit.models.shares import REWRITES_BASE, Shares, layers_of, own_rows
from rmkit.models.stored_tensors import unmap
from rmkit.models.token_rows import embedding_tables
from rmkit.models.tuning import OnFinding, Tuning
from rmkit.models.witness import check_base, needs_witness

T = TypeVar("T")


class _Unit(nn.Module):
    """Modules that FSDP gathers together. It stands outside the model, so that any function can be its forward."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        super().__init__()
        self.parts = nn.ModuleList(modules)

    def forward(self, function: Callable[..., T], *inputs: Any) -> T:
        return function(*inputs)


class _FrozenTable:
    """Runs a function as a `_Unit` does, on one whole copy of a token table. FSDP would hold two.

    No gradient has to be summed, so the copy can simply live for as long as anything uses it.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._unit = _Unit(modules)
        self._in_use: WeakValueDictionary[str, Tensor] = WeakValueDictionary()

    def __call__(self, function: Callable[..., T], *inputs: Any) -> T:
        weights = {}
        for name, weight in self._unit.named_parameters():
            if isinstance(weight, DTensor):
                kept = self._in_use.get(name)  # by an earlier forward, for its backward pass
                if kept is None:
                    weights[name] = self._in_use[name] = gathered(weight, weight.device)
                else:
                    weights[name] = kept
                    send_rows(weight)
        return torch.func.functional_call(self._unit, weights, (function, *inputs))


def _tables(model: Network) -> dict[Tensor, list[nn.Module]]:
    """Each token matrix, with the outermost modules that use it. Tied tables and an encoder-decoder's have several."""
    users: dict[Tensor, list[nn.Module]] = {}
    for table in embedding_tables(model).values():
        weight = own_weight(table)
        if isinstance(weight, nn.Parameter):
            users.setdefault(weight, []).append(table)
    for module in model.modules():
        for weight in module.parameters(recurse=False):
            if weight in users and not any(module in user.modules() for user in users[weight]):
                users[weight].append(module)
    return users


class Sharded(Unsharded):
    """Shards a model that was loaded with `shares`, and moves it to the device. Every process builds one."""

    world: World

    def __init__(self, model: Network, shares: Shares, hardware: Hardware, world: World) -> None:
        start_process_group(hardware)
        self.world = world
        self._device = hardware.device
        self._mesh = init_device_mesh(hardware.device.type, (world.size,))
        self._units: dict[nn.Module, tuple[int, _Unit | _FrozenTable]] = {}  # by module, with its number in the world
        self._trains = any(parameter.requires_grad for parameter in model.parameters())
        self._precision = MixedPrecisionPolicy()
        inner = unwrap(model)
        if inner is model and self._trains and hardware.dtype != torch.float32:
            self._precision = MixedPrecisionPolicy(hardware.dtype, torch.float32, cast_forward_inputs=False)

        tables = _tables(inner)
        for weight in list(tables):
            if weight.requires_grad and inner is not model:  # it belongs to the adapter
                del tables[weight]
        for parameter in model.parameters():
            if parameter not in shares and parameter not in tables:
                parameter.data = parameter.data.to(self._device, copy=True)  # a view would keep its file mapped
        for buffer in model.buffers():
            buffer.data = buffer.data.to(self._device, copy=True)
        units = []
        for weight, modules in tables.items():
            units.append(self._shard(modules, [weight], shares))
            self._route(modules, units[-1] if weight.requires_grad else _FrozenTable(modules))
        for layer in layers_of(inner):
            units.append(self._shard([layer], [weight for weight in layer.parameters() if weight in shares], shares))
            self._route([layer], units[-1])

        self._root = _Unit(units)
        fully_shard(self._root, mesh=self._mesh)
        self._root(lambda: None)  # FSDP takes the first module that runs for the root
        world.sharded = True

    @torch.no_grad()
    def _shard(self, modules: Sequence[nn.Module], matrices: Sequence[Tensor], shares: Shares) -> _Unit:
        unit = _Unit(modules)
        values = {}
        whole = {parameter for parameter in unit.parameters() if parameter not in set(matrices)}
        for name, parameter in unit.named_parameters():
            if parameter not in whole:
                values[name] = shares.take(parameter), parameter.data
                parameter.data = torch.empty(parameter.shape, dtype=parameter.dtype, device=self._device)
        fully_shard(unit, mesh=self._mesh, reshard_after_forward=True, mp_policy=self._precision, ignored_params=whole)
        for name, (rows, loaded) in values.items():
            local(unit.get_parameter(name)).copy_(rows)
            unmap(rows)
            unmap(loaded)  # of a token table, loading may have looked at every row
        for matrix in matrices:  # they have been replaced, but a caller may still refer to them
            matrix.data = matrix.new_empty(0)
        return unit

    def _route(self, modules: Sequence[nn.Module], unit: _Unit | _FrozenTable) -> None:
        for module in modules:
            self._units[module] = (len(self.world.units), unit)
            module.forward = partial(self._forward, module, module.forward)
        self.world.units.append(partial(self._help, unit))

    def _forward(self, module: nn.Module, own_forward: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        return self.run(module, partial(own_forward, **kwargs), *args)

    @torch.no_grad()
    def _help(self, unit: _Unit | _FrozenTable) -> None:
        """An empty forward, and not a bare gather: FSDP prefetches in the backward pass by the order of forwards."""
        with self.world.exchanging():
            unit(lambda: None)

    def in_pass(self, function: Callable[[], T]) -> T:
        errors: list[BaseException] = []
        return _unless_failed(self._root(partial(_holding_back, errors, function)), errors)

    def run(self, module: nn.Module, function: Callable[..., T], *inputs: Any) -> T:
        if module not in self._units:
            return function(*inputs)
        number, unit = self._units[module]
        if self.world.is_exchanging:  # the backward pass recomputes it
            return unit(function, *inputs)
        self.world.agree_on(number + WITH_GRADIENTS if self._trains and torch.is_grad_enabled() else number)
        errors: list[BaseException] = []
        with self.world.exchanging():
            output: Any = unit(partial(_holding_back, errors, function), *inputs)
        return _unless_failed(output, errors)

    def whole(self, table: Any) -> Tensor:
        if table not in self._units or self.world.is_exchanging:
            return table.weight
        is_frozen = isinstance(self._units[table][1], _FrozenTable)  # otherwise FSDP frees the memory after the run
        with torch.no_grad():
            return self.run(table, lambda: table.weight if is_frozen else table.weight.clone())

    def _parts(self) -> Iterator[Tensor]:
        return (local(parameter.detach()) for parameter in self._root.parameters() if is_sharded(parameter))

    def release(self) -> None:
        """Free this process's shares. The model cannot run after that."""
        for part in self._parts():
            part.untyped_storage().resize_(0)

    @contextmanager
    def making_room(self, model: Network, load_copy: Callable[[], tuple[Network, Sharded]]) -> Iterator[Network]:
        """Yield a copy of `model` that is loaded into its memory. Afterwards, `model` gets the copy's values."""
        parameters = {name: weight.detach() for name, weight in model.named_parameters() if is_sharded(weight)}
        sizes = {name: local(weight).untyped_storage().nbytes() for name, weight in parameters.items()}
        self.release()
        copy, _ = load_copy()
        yield copy
        self.world.gather(None)  # the others may still be running the copy
        for name, weight in parameters.items():
            values = local(copy.get_parameter(name).detach())
            local(weight).untyped_storage().resize_(sizes[name])
            local(weight).copy_(values)
            values.untyped_storage().resize_(0)


def _holding_back(errors: list[BaseException], function: Callable[..., T], *inputs: Any) -> T | None:
    """An exception must not pass through FSDP, which would keep the weights gathered and so skip its next exchange."""
    try:
        return function(*inputs)
    except BaseException as error:
        errors.append(error)
        return None


def _unless_failed(output: T, errors: list[BaseException]) -> T:
    if errors:
        raise errors.pop()
    return output


def shares_of(pretrained: Pretrained, hardware: Hardware, world: World, report: OnFinding) -> Shares:
    """What to load this model with, once it is known that it can be sharded, and that its base is the right one."""
    if stored_quantisation(pretrained.config) or pretrained.trained_in_4bit:
        raise InputError(f"{pretrained.path} runs on quantised weights, which cannot be sharded. Drop --shard.")
    if pretrained.adapter.get("init_lora_weights", True) not in (True, False, "gaussian", "eva", "orthogonal"):
        raise InputError(REWRITES_BASE)
    if needs_witness(pretrained):
        shares = Shares(world.rank, world.size)
        on_cpu = Hardware(CPU, hardware.dtype)
        model = load_model(pretrained, on_cpu, scorer=pretrained.record.scorer, on_finding=report, shares=shares)
        sharded = Sharded(model, shares, hardware, world)
        check_base(pretrained, model, hardware, report)
        sharded.release()
    return Shares(world.rank, world.size)


def load_sharded(
    pretrained: Pretrained,
    hardware: Hardware,
    world: World,
    *,
    scorer: bool,
    tuning: Tuning | None = None,
    on_finding: OnFinding,
) -> tuple[Network, Sharded]:
    """`load_model`, by all processes together."""
    shares = shares_of(pretrained, hardware, world, on_finding)
    on_cpu = Hardware(CPU, hardware.dtype)
    model = load_model(pretrained, on_cpu, scorer=scorer, tuning=tuning, on_finding=on_finding, shares=shares)
    return model, Sharded(model, shares, hardware, world)


def is_sharded(tensor: Tensor) -> bool:
    """Whether each process holds only a part of this tensor."""
    return isinstance(tensor, DTensor)


def local(tensor: Tensor) -> Tensor:
    """This process's part of a tensor."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _pass_rows(tensor: DTensor, whole: Tensor | None) -> None:
    """Each process broadcasts its rows in turn. An all-gather would need a second whole tensor as its buffer."""
    mesh = tensor.device_mesh
    own = local(tensor.detach())
    for rank in range(mesh.size()):
        place = own_rows(torch.empty(tensor.shape, device="meta") if whole is None else whole, rank, mesh.size())
        if not len(place):
            continue
        if rank == mesh.get_local_rank():
            rows = own
        else:
            rows = place if place.device == own.device else own.new_empty(place.shape)
        if mesh.size() > 1:
            dist.broadcast(rows, rank)
        if whole is not None and rows is not place:
            place.copy_(rows)


def gathered(tensor: DTensor, device: torch.device) -> Tensor:
    """All rows of a sharded tensor. Every other process calls this too, or `send_rows`."""
    whole = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    _pass_rows(tensor, whole)
    return whole


def send_rows(tensor: DTensor) -> None:
    """Help the others to gather a sharded tensor."""
    _pass_rows(tensor, None)


def laid_out_like(parameter: Tensor, tensor: Tensor) -> Tensor:
    """A tensor on the parameter's device, and sharded as that is. One that was whole is copied."""
    if isinstance(tensor, DTensor):
        return tensor
    if not isinstance(parameter, DTensor) or tensor.shape != parameter.shape:
        return tensor.to(parameter.device, copy=True)
    mesh = parameter.device_mesh
    sharded = torch.empty_like(parameter.detach())
    local(sharded).copy_(own_rows(tensor, mesh.get_local_rank(), mesh.size()))
    return sharded

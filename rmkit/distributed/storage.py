"""Write and read sharded tensors, so that no process holds much more than its share. All of it is safetensors."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor

from rmkit.distributed.processes import World
from rmkit.distributed.sharding import gathered, is_sharded, send_rows
from rmkit.models.internals import Network, as_stored
from rmkit.models.library_errors import quietly
from rmkit.models.shares import layers_of
from rmkit.models.token_rows import embedding_tables
from rmkit.results.files import write_json

Tensors = dict[str, Tensor]
FILES_PER_PROCESS = 16  # torch's writer holds each file in memory, twice


@contextmanager
def _plain_errors() -> Iterator[None]:
    """torch wraps whatever any process raised, even Ctrl-C, and warns of `no_dist` though it was asked for."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except dcp.CheckpointException as failure:  # every process gets it
        error, _ = next(iter(failure.failures.values()))
        raise (error if isinstance(error, KeyboardInterrupt) else OSError(str(error))) from None


def save_shards(tensors: Tensors, folder: Path, world: World) -> None:
    """Each process writes its own rows, with torch.distributed.checkpoint. Its usual format would hold a pickle."""
    total = sum(tensor.numel() for tensor in tensors.values())
    files = {}
    written = 0
    for name, tensor in tensors.items():
        files[name] = 1 + written * FILES_PER_PROCESS // total
        written += tensor.numel()
    writer = dcp.HuggingFaceStorageWriter(str(folder), fqn_to_index_mapping=files, save_distributed=True)
    world.gather(None)
    with _plain_errors():
        dcp.save(tensors, storage_writer=writer, process_group=world.group, no_dist=world.size == 1)


def load_shards(folder: Path, parameters: Mapping[str, Tensor]) -> Tensors:
    """What any number of processes saved. A tensor called `NAME` or `NAME/...` is sharded as that parameter is."""
    reader = dcp.HuggingFaceStorageReader(str(folder))
    tensors = {}
    for name, stored in reader.read_metadata().state_dict_metadata.items():
        assert isinstance(stored, dcp.TensorStorageMetadata)
        parameter = parameters.get(name.partition("/")[0])
        if parameter is not None and is_sharded(parameter):
            tensors[name] = torch.empty_like(parameter.detach())
        else:
            tensors[name] = torch.empty(stored.size, dtype=stored.properties.dtype)
    with _plain_errors():
        dcp.load(tensors, storage_reader=reader, no_dist=True)
    return tensors


def _state_by_layer(model: Network) -> list[Tensors]:
    """The model's state in parts: all that is small, each token table, and each layer."""
    modules = [*embedding_tables(model).values(), *layers_of(model)]
    places: dict[Tensor, int] = {}
    for place, module in enumerate(modules, 1):
        for tensor in (*module.parameters(), *module.buffers()):
            places.setdefault(tensor, place)
    parts: list[Tensors] = [{} for _ in range(len(modules) + 1)]
    for name, tensor in model.state_dict(keep_vars=True).items():
        parts[places.get(tensor, 0)][name] = tensor
    return [part for part in parts if part]


def _gathered(part: Tensors, world: World, device: torch.device | None) -> Tensors:
    """Whole tensors on `device`. Without one, this process only sends its rows. Tied tensors stay one."""
    whole = {}
    with torch.no_grad(), world.exchanging():
        for tensor in dict.fromkeys(part.values()):
            if device:
                whole[tensor] = gathered(tensor, device) if isinstance(tensor, DTensor) else tensor.detach().to(device)
            elif isinstance(tensor, DTensor):
                send_rows(tensor)
    return {name: whole[tensor] for name, tensor in part.items()} if device else {}


def whole_tensors(model: Network, world: World, *, repeat_tied: bool = False) -> Iterator[tuple[str, Tensor]]:
    """Each tensor of a model without an adapter, named and laid out as in its files, a layer at a time.

    The model may be sharded or not. Every process must go through all of them.
    """
    for part in _state_by_layer(model):
        world.gather(None)
        yield from as_stored(model, _gathered(part, world, model.device), repeat_tied=repeat_tied).items()


def save_model_weights(model: Network, folder: Path, world: World) -> None:
    """Write a sharded model as transformers loads it, with a file for each layer. The processes take turns."""
    if world.rank == 0:  # this comes first, because it deletes the weight files that it finds
        with quietly():
            model.save_pretrained(folder, state_dict={})  # the configs, and any code of the model's own
    parts = _state_by_layer(model)
    files: dict[str, str] = {}
    size = 0
    for first in range(0, len(parts), world.size):
        world.gather(None)
        own: Tensors = {}
        for rank, part in enumerate(parts[first : first + world.size]):
            own |= _gathered(part, world, torch.device("cpu") if rank == world.rank else None)
        if own:
            file = f"model-{first + world.rank + 1:05}-of-{len(parts):05}.safetensors"
            own = {name: tensor.contiguous() for name, tensor in as_stored(model, own).items()}
            save_file(own, folder / file, {"format": "pt"})
            files |= dict.fromkeys(own, file)
            size += sum(tensor.nbytes for tensor in own.values())
    written = world.gather((files, size))
    if world.rank == 0:
        index = {
            "metadata": {"total_size": sum(size for _, size in written)},
            "weight_map": {name: file for files, _ in written for name, file in files.items()},
        }
        write_json(folder / "model.safetensors.index.json", index)

"""A network's parameters and buffers, under their keys in a checkpoint."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import replace

from mindspore import Tensor, nn

from .._mindspore.prefixes import prefixes_names
from ..parallel import rank, world_size
from ..parallel.agreement import together
from .adapter import Adapter
from .checkpoint import Item


def parameter_items(network: nn.Cell, optimizer: Adapter) -> dict[str, Item]:
    trained = {id(param): layout for param, layout in zip(optimizer.weights, optimizer.layouts)}
    declared = optimizer.declared_layouts
    items: dict[str, Item] = {}
    for param in {id(p): p for p in (*network.get_parameters(), *optimizer.weights)}.values():
        if (key := f"model/{param.name}") in items:
            raise ValueError(f"two parameters are named {param.name}; give each its own name")
        layout = trained.get(id(param), declared.get(param.name))
        items[key] = Item(param, layout, own=id(param) not in trained)
    return items


def buffer_items(network: nn.Cell) -> dict[str, Item]:
    return {key: Item(buffer, own=True) for key, (_, buffer) in _buffers(network).items()}


def buffer_items_of_format_1(network: nn.Cell, parameters: int) -> dict[str, Item]:
    """It numbered the buffers, after the parameters."""
    named = (pair for _, cell in network.cells_and_names() for pair in _own_buffers(cell))
    return {
        f"model/buffer.{number}.{name}": Item(buffer, own=True)
        for number, (name, buffer) in enumerate(named, parameters)
    }


def transient_buffers(network: nn.Cell) -> list[str]:
    """The keys of the buffers that were registered with `persistent=False`."""
    buffers = _buffers(network)
    persistent = network.state_dict() if buffers else {}
    return [key for key, (path, _) in buffers.items() if path not in persistent]


def once_if_equal(items: Mapping[str, Item]) -> dict[str, Item]:
    """Have only the first replica save what is the same on all, such as a frozen weight."""
    if world_size() == 1:
        return dict(items)
    own = {key: item for key, item in items.items() if item.own}
    ranks = together(lambda: {key: _digest(item) for key, item in own.items()})
    result = dict(items)
    for key, item in own.items():
        replicas = item.layout.replicas if item.layout else range(world_size())
        if all(ranks[other].get(key) == ranks[rank()][key] for other in replicas):
            result[key] = replace(item, own=False)
    return result


def _digest(item: Item) -> str:
    return f"{item.tensor.shape}{hashlib.sha256(item.values().reshape(-1).data).hexdigest()}"


def _buffers(network: nn.Cell) -> dict[str, tuple[str, Tensor]]:
    """Each buffer's path and value, by a key that names it as MindSpore names parameters."""
    found = list(_walk(network, "", "", set()))
    names = [name for name, _, _ in found]
    distinct = len(set(names)) == len(names)
    return {f"buffer/{name if distinct else path}": (path, value) for name, path, value in found}


def _walk(
    cell: nn.Cell, prefix: str, path: str, seen: set[int]
) -> Iterator[tuple[str, str, Tensor]]:
    seen.add(id(cell))
    for name, buffer in _own_buffers(cell):
        yield prefix + name, path + name, buffer
    for name, child in cell.name_cells().items():
        if id(child) not in seen:
            # A wrapper such as nn.WithLossCell leaves the names of what it holds as they are.
            inner = f"{prefix}{name}." if prefixes_names(cell) else prefix
            yield from _walk(child, inner, f"{path}{name}.", seen)


def _own_buffers(cell: nn.Cell) -> Iterator[tuple[str, Tensor]]:
    yield from cell.named_buffers(recurse=False, remove_duplicate=False)

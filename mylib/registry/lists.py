"""The tensors among an op's arguments, of which some are members of lists.

`spread` gives each member an entry of its own, such as "xs[0]", and `gathered` undoes that. A
member may be anything that stands for a tensor: a term, a node or a recipe.
"""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor


def tensors_in(arguments: Mapping[str, Any]) -> list[Tensor]:
    found = []
    for value in arguments.values():
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += [x for x in value if isinstance(x, Tensor)]
    return found


def map_tensors(function: Callable[[Tensor], Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Lists become tuples, so that the result can be a key."""

    def mapped(value: Any) -> Any:
        if isinstance(value, Tensor):
            return function(value)
        return tuple(map(mapped, value)) if isinstance(value, list | tuple) else value

    return {name: mapped(value) for name, value in arguments.items()}


def floats_among(arguments: Mapping[str, Any]) -> list[bool]:
    """For each argument, whether it is a float tensor or a list with one."""
    return [any(x.is_floating_point() for x in tensors_in({k: v})) for k, v in arguments.items()]


def spread(arguments: Mapping[str, Any], numbers: bool = False) -> dict[str, Any]:
    """An empty list stays one entry, as a tuple. So does a list of ints, unless `numbers`."""
    entries = {}
    for name, value in arguments.items():
        if not isinstance(value, list | tuple):
            entries[name] = value
        elif value and (numbers or not all(isinstance(x, int) for x in value)):
            entries.update({f"{name}[{index}]": x for index, x in enumerate(value)})
        else:
            entries[name] = tuple(value)
    return entries


def gathered(entries: Mapping[str, Any]) -> dict[str, Any]:
    """A list's members must come in their order."""
    arguments: dict[str, Any] = {}
    for key, value in entries.items():
        if (name := parameter_of(key)) == key:
            arguments[name] = value
        else:
            arguments.setdefault(name, []).append(value)
    return arguments


def parameter_of(key: str) -> str:
    return key.partition("[")[0]


def on_entries(function: Callable[[dict[str, Any]], Any]) -> Callable[[Mapping[str, Any]], Any]:
    """A function of arguments, as one of their entries."""
    return lambda entries: function(gathered(entries))

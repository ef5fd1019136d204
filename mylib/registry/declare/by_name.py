"""Functions, such as rules, that take only the arguments that they name."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from mylib.registry.errors import DeclarationError
from mylib.registry.text import unknown


def in_full(
    function: Callable[..., Any],
    count: int,
    names: Collection[str],
    by_name: Callable[..., Mapping[str, Any]],
    what: str,
) -> Callable[..., Any]:
    """`function`, for a call with all `count` arguments. `by_name` gives those their `names`.

    One that takes them all by position is given back as it is.
    """
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # it does not say, or is no callable
        return function
    own = signature.parameters.values()
    if any(p.kind in (p.VAR_POSITIONAL, p.POSITIONAL_ONLY) for p in own):
        return function
    wanted = [p.name for p in own if p.kind is not p.VAR_KEYWORD]
    strangers = [name for name in wanted if name not in names]
    by_position = [p.name for p in own if p.kind is p.POSITIONAL_OR_KEYWORD]
    if (strangers and len(wanted) >= count) or (by_position == list(names) and len(own) == count):
        return function
    for name in strangers:
        raise DeclarationError(f"{what}: {unknown('parameter', name, names)}")
    if len(wanted) < len(own):
        wanted = list(names)

    def named(*args: Any, **kwargs: Any) -> Any:
        given = by_name(*args, **kwargs)
        return function(**{name: given[name] for name in wanted})

    return named

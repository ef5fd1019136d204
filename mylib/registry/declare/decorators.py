"""Errors for an op's decorators that are written with parentheses too many or too few."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from mylib.registry.errors import DeclarationError

Method = TypeVar("Method", bound=Callable[..., Any])


def needs_arguments(usage: str) -> Callable[[Method], Method]:
    """Without them it would take the function for one, and declare nothing."""

    def guard(method: Method) -> Method:
        @functools.wraps(method)
        def guarded(op: Any, *args: Any, **kwargs: Any) -> Any:
            if any(map(callable, args)) or not (args or kwargs):
                raise DeclarationError(
                    f"{op.name}: `{method.__name__}` needs arguments. Write `{usage}`."
                )
            return method(op, *args, **kwargs)

        return cast(Method, guarded)

    return guard


def takes_no_arguments(method: Method) -> Method:
    @functools.wraps(method)
    def guarded(op: Any, function: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not callable(function) or args or kwargs:
            raise DeclarationError(
                f"{op.name}: `{method.__name__}` takes a function and nothing else. "
                f"Write `@op.{method.__name__}`, without parentheses."
            )
        return method(op, function)

    return cast(Method, guarded)

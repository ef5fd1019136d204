"""The errors and the warning that mylib raises."""

import warnings

from mylib.registry.text import printable_lines


class DeclarationError(TypeError):
    """An op or a kernel was declared in a way that cannot work."""


class BuildError(RuntimeError):
    """A C++ kernel could not be compiled or loaded."""

    def __str__(self) -> str:
        return printable_lines(super().__str__())  # a compiler quotes the source


class CompilerKilled(BuildError):
    """A signal ended the compiler, so another attempt may succeed."""


class FallbackWarning(UserWarning):
    """mylib stepped aside. The result is right, but it comes from PyTorch's own kernels."""


_warned: set[str] = set()


def warn_once(message: str, topic: str | None = None) -> None:
    """Once for each topic, which by default is the message.

    Python's own filter is no help here: Dynamo resets it around every compile.
    """
    if (topic or message) not in _warned:
        _warned.add(topic or message)
        warnings.warn(message, FallbackWarning, stacklevel=2)

"""Small libraries that kernels call through a pointer, so that a new one rebuilds no kernel."""

from __future__ import annotations

import ctypes
from pathlib import Path

from mylib.registry.cpp.build import build, load
from mylib.registry.errors import BuildError


class Part:
    def __init__(self, path: Path, text: str = "", label: str = "") -> None:
        """The file at `path`, followed by `text`."""
        self.path = path
        self.label = label or str(path)
        self._text = text
        self._loaded: ctypes.CDLL | BuildError | None = None

    def build(self) -> Path:
        return build(self.path, self._text, prelude="")

    def address(self, symbol: str) -> int:
        """Builds if need be. A failure is remembered, so that it costs one compile at most."""
        if self._loaded is None:
            try:
                self._loaded = load(self.build(), self.path)
            except BuildError as problem:
                self._loaded = problem
        if isinstance(self._loaded, BuildError):
            raise self._loaded
        if not hasattr(self._loaded, symbol):
            raise BuildError(f"{self.path} does not export `{symbol}`.")
        return ctypes.cast(self._loaded[symbol], ctypes.c_void_p).value or 0

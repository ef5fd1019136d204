"""Small libraries that kernels call through a pointer, so that a new one rebuilds no kernel."""

from __future__ import annotations

import ctypes
from pathlib import Path

from mylib.registry.cpp.attempts import Attempts
from mylib.registry.cpp.build import build, is_built, load
from mylib.registry.cpp.source import source_digest
from mylib.registry.errors import BuildError


class Part:
    def __init__(self, path: Path, text: str = "", label: str = "") -> None:
        """The file at `path`, followed by `text`."""
        self.path = path
        self.label = label or str(path)
        self._text = text
        self._loaded: ctypes.CDLL | None = None
        self._attempts = Attempts()
        self.loaded_source = ""
        """A digest of the file as it was loaded."""

    def build(self) -> Path:
        return build(self.path, self._text, prelude="")

    def is_built(self) -> bool:
        return is_built(self.path, self._text, prelude="")

    def try_to_build(self) -> bool:
        """`address` reports a failure."""
        try:
            if self._loaded is None:
                self._attempts.run(self.build)
        except BuildError:
            return False
        return True

    def address(self, symbol: str) -> int:
        """Builds if need be. Raises `BuildError`."""
        if self._loaded is None:
            self._loaded = self._attempts.run(lambda: load(self.build(), self.path))
            self.loaded_source = source_digest(self.path)
        if not hasattr(self._loaded, symbol):
            raise BuildError(f"{self.path} does not export `{symbol}`.")
        return ctypes.cast(self._loaded[symbol], ctypes.c_void_p).value or 0

"""Binding a C++ function to the dispatcher, which then calls it with no Python between."""

from __future__ import annotations

import ctypes
import os
import threading
from pathlib import Path

from mylib.registry.cpp.attempts import Attempts
from mylib.registry.cpp.build import build, load
from mylib.registry.cpp.source import parameter_list, require_function, result_type, source_digest
from mylib.registry.errors import BuildError
from mylib.registry.schema.specs import OpSpec

# A registration lives in a handle, not in a static initialiser, so that it can be withdrawn.
_BINDING = """
static {result} mylib_call_{function}({parameters}) {{ return {function}({arguments}); }}
extern "C" __attribute__((visibility("default")))
void* mylib_register_{function}(const char* ns, const char* name) {{
  auto* library = new torch::Library(torch::Library::IMPL, ns, c10::DispatchKey::CPU, "mylib", 0);
  library->impl(name, TORCH_FN(mylib_call_{function}));
  return library;
}}
"""
_WITHDRAW = """
extern "C" __attribute__((visibility("default")))
void mylib_withdraw(void* library) { delete static_cast<torch::Library*>(library); }
"""

# The ops of a family share a file, and one build serves them all.
_bindings: dict[tuple[Path, str], dict[str, str]] = {}
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # a child must not inherit the lock from a thread that it lacks
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


class CppFunction:
    def __init__(self, op: OpSpec, path: Path) -> None:
        require_function(op, path)
        self._op = op
        self.path = path.resolve()
        self.source = source_digest(self.path)
        self._family = _bindings.setdefault((self.path, self.source), {})
        self._family[op.function_name] = _BINDING.format(
            result=result_type(op),
            function=op.function_name,
            parameters=parameter_list(op),
            arguments=", ".join(f"{p.name}_" for p in op.parameters),
        )
        self._loaded: tuple[ctypes.CDLL, int] | None = None
        self._attempts = Attempts()

    def register(self, entry: str) -> None:
        """Builds if need be. Raises `BuildError`."""
        with _lock:
            if self._loaded is None:
                self._loaded = self._attempts.run(lambda: self._load(entry))

    def withdraw(self) -> None:
        with _lock:
            if self._loaded is not None:
                library, handle = self._loaded
                library.mylib_withdraw(ctypes.c_void_p(handle))
                self._loaded = None

    def address(self, symbol: str) -> int:
        """Of something else that the loaded file exports, or 0."""
        if self._loaded is None or not hasattr(library := self._loaded[0], symbol):
            return 0
        return ctypes.cast(library[symbol], ctypes.c_void_p).value or 0

    def try_to_build(self) -> bool:
        """Without the lock, so that several can at once. `register` reports a failure."""
        try:
            if self._loaded is None:
                self._attempts.run(self.build)
        except BuildError:
            return False
        return True

    def build(self) -> Path:
        return build(self.path, "".join(sorted(self._family.values())) + _WITHDRAW)

    def _load(self, entry: str) -> tuple[ctypes.CDLL, int]:
        library = load(self.build(), self.path)
        register = library[f"mylib_register_{self._op.function_name}"]
        register.restype = ctypes.c_void_p
        return library, register(self._op.namespace.encode(), entry.encode())

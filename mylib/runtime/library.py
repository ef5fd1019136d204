"""Building and loading the runtime's C++, which is a Python module."""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import importlib.util
import sysconfig
import threading
from pathlib import Path
from types import ModuleType

from mylib.registry.cpp import build as builds
from mylib.registry.cpp import toolchain
from mylib.registry.cpp.attempts import Attempts
from mylib.registry.errors import BuildError
from mylib.runtime import torch_private

SOURCE = Path(__file__).with_name("runtime.cpp")
_NAME = "mylib_runtime"
_PRELUDE = f"// for {sysconfig.get_config_var('SOABI')}"
_attempts = Attempts()


def build() -> Path:
    return builds.build(SOURCE, "", _PRELUDE, toolchain.python_flags)


@functools.cache
def module() -> ModuleType:
    """Builds if need be. Raises `BuildError`."""
    return _attempts.run(_load)


@functools.cache
def _builder() -> threading.Thread | None:
    def try_to_build() -> None:
        with contextlib.suppress(BuildError):  # `module` raises it again
            _attempts.run(build)

    if builds.is_built(SOURCE, "", _PRELUDE):
        return None
    thread = threading.Thread(target=try_to_build, name="mylib runtime")
    thread.start()
    return thread


def start_building() -> None:
    """Beside the first compile, most of which needs only one core."""
    _builder()


def finish_building() -> None:
    if thread := _builder():
        thread.join()


def _load() -> ModuleType:
    loader = importlib.machinery.ExtensionFileLoader(_NAME, str(build()))
    try:
        loaded = importlib.util.module_from_spec(
            importlib.machinery.ModuleSpec(_NAME, loader, origin=loader.path)
        )
    except ImportError as problem:
        raise BuildError(f"mylib could not load its build of {SOURCE}: {problem}") from None
    if not torch_private.finds_impl(loaded.address_of_impl):
        raise BuildError("mylib's runtime does not know how this torch lays out its tensors.")
    return loaded

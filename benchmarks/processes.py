"""Measuring in a new process that has caches of its own."""

import compileall
import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import mylib
import mylib_entry


def keep_bytecode() -> None:
    """As pip does for torch. A checkout has none where Python is told to write none."""
    for package in (mylib, mylib_entry):
        compileall.compile_dir(package.__path__[0], quiet=1)


def prime() -> dict[str, float]:
    """Inductor probes the compiler once per cache."""
    torch.compile(lambda x: x.sin().cos())(torch.randn(64))
    return {}


def measure(
    module: str, ours: Path, inductors: Path, *words: str, **environment: str
) -> dict[str, float]:
    """Calls the module's function that the first word names, with these two caches."""
    environment |= {"MYLIB_CACHE_DIR": str(ours), "TORCHINDUCTOR_CACHE_DIR": str(inductors)}
    command = [sys.executable, "-m", module, "--call", *words]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(result.stderr)
    figures: dict[str, float] = json.loads(result.stdout.splitlines()[-1])
    return figures


def run(main: Callable[[], None], functions: dict[str, Any]) -> None:
    """A module's entry point, which is also the other side of `measure`."""
    if sys.argv[1:2] != ["--call"]:
        return main()
    with torch.no_grad():
        figures = (functions | {"prime": prime})[sys.argv[2]](*sys.argv[3:])
    return print(json.dumps({name: round(value, 3) for name, value in figures.items()}))

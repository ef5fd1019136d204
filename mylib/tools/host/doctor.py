"""`mylib doctor`: what mylib finds on this machine."""

from __future__ import annotations

import platform
import shlex
from importlib import metadata
from typing import Literal

import torch
from pydantic import BaseModel

from mylib.compile_backend.select import verdicts
from mylib.registry.declare import plugins
from mylib.registry.errors import BuildError
from mylib.registry.host import cache, compilers
from mylib.registry.text import table
from mylib.tools.bench.results import Machine


class Findings(BaseModel):
    format: Literal[1] = 1
    versions: dict[str, str | None]
    machine: Machine
    gpus: list[str]
    compiler: str | None
    plugins: dict[str, str]
    cache: str
    builds: int
    verdicts: int
    problems: list[str]

    def __str__(self) -> str:
        rows = [(name, version or "not installed") for name, version in self.versions.items()]
        rows += [
            ("processor", self.machine.processor),
            ("instruction set", f"{self.machine.instruction_set}, {self.machine.threads} threads"),
            ("GPUs", ", ".join(self.gpus) or "none"),
            ("compiler", self.compiler or "none"),
            *((f"plugin {name}", state) for name, state in self.plugins.items()),
            ("cache", f"{self.cache}: {self.builds} build(s), {self.verdicts} verdict(s)"),
            ("to retune", "mylib verdicts clear"),
            ("to clear the cache", f"rm -r {shlex.quote(self.cache)}"),
            *(("PROBLEM", problem) for problem in self.problems),
        ]
        return table(rows)


def examine() -> Findings:
    folder, problems = cache.folder(), []
    if reason := cache.why_refused("builds") or cache.why_refused("verdicts"):
        problems.append(f"The cache {cache.configured()} is not used: {reason}.")
    try:
        compiler = compilers.version(*compilers.compiler())
    except BuildError as problem:
        compiler = None
        problems.append(str(problem))
    if verdicts.epoch() == verdicts.UNWRITABLE:
        problems.append("The cache cannot be written. Set MYLIB_CACHE_DIR to another folder.")
    if "mylib" not in metadata.entry_points(group="torch_dynamo_backends").names:
        problems.append('torch.compile does not know backend="mylib". Install mylib with pip.')
    states = plugins.load()
    problems += [f"The plugin {name} is broken." for name in states if states[name] != "loaded"]
    packages = {"mylib": "torch-mylib", "torch": "torch", "triton": "triton"}
    return Findings(
        versions={k: _version(v) for k, v in packages.items()}
        | {"python": platform.python_version()},
        machine=Machine(),
        gpus=[torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
        compiler=compiler,
        plugins=states,
        cache=str(folder),
        builds=len(list(folder.glob("builds/*/*.so"))),
        verdicts=len(verdicts.stored()),
        problems=problems,
    )


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None

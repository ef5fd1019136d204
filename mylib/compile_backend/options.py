"""The `mylib.*` keys of `torch.compile(options=...)`."""

import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator

from mylib.compile_backend import torch_private
from mylib.registry.declare import catalog
from mylib.registry.declare.op import FusedOp
from mylib.registry.text import unknown

_PREFIX = "mylib."
_PLACE = re.compile(r"(?P<op>[^@]+)@(?P<file>.+):(?P<line>[0-9]+)")


class OptionError(ValueError):
    """The user's own mistake, so it is raised and nothing falls back."""


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    select: Literal["auto", "rules", "always"] = "auto"
    disable: tuple[str, ...] = ()
    only: tuple[str, ...] | None = None
    strict: bool = False
    mode: str | None = None
    activations: Literal["float", "int8"] = "float"
    unpad: bool = True

    @field_validator("only")
    @classmethod
    def _full_names(cls, names: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if any("@" in name for name in names or ()):
            raise ValueError("Only mylib.disable takes places.")
        return names and tuple(sorted(_known(name) for name in names))

    @field_validator("disable")
    @classmethod
    def _full_entries(cls, entries: tuple[str, ...]) -> tuple[str, ...]:
        if any("@" in entry and not _PLACE.fullmatch(entry) for entry in entries):
            raise ValueError('A place has the form "attention@model.py:42".')
        parts = (entry.partition("@") for entry in entries)
        return tuple(sorted(_known(name) + at + place for name, at, place in parts))

    def allowed(self) -> list[str]:
        """The approximations that ops may make."""
        return ["int8 activations"] if self.activations == "int8" else []

    def names_places(self) -> bool:
        return any("@" in entry for entry in self.disable)

    def disables_place(self, op: FusedOp, file: str, line: int) -> bool:
        """An entry covers the op's backward too. Its file may be any tail of the path."""
        for entry in filter(None, map(_PLACE.fullmatch, self.disable)):
            tail = PurePath(entry["file"]).parts
            here = int(entry["line"]) == line and PurePath(file).parts[-len(tail) :] == tail
            if here and any(op in named.family() for named in catalog.with_overloads(entry["op"])):
                return True
        return False

    def ops(self) -> list[FusedOp]:
        return [
            member
            for op in catalog.ops()
            if not _is_among(op, self.disable) and (self.only is None or _is_among(op, self.only))
            for member in op.family()
        ]


def _known(name: str) -> str:
    catalog.with_overloads(name)  # which raises for an unknown one
    return catalog.qualified(name)


def _is_among(op: FusedOp, names: tuple[str, ...]) -> bool:
    """A name covers its overloads."""
    return op.name in names or op.spec.public_name in names


def split(options: Mapping[str, Any] | None) -> tuple[Options, dict[str, Any]]:
    """Our options, and the ones that are Inductor's."""
    ours, theirs = {}, {}
    for key, value in (options or {}).items():
        name = key.removeprefix(_PREFIX)
        if name == key:
            theirs[key] = value
        elif name in Options.model_fields:
            ours[name] = value
        else:
            valid = [_PREFIX + field for field in Options.model_fields]
            raise OptionError(unknown("option", key, valid))
    try:
        return Options(**ours), theirs
    except ValidationError as problem:
        error = problem.errors()[0]
        name = str(error["loc"][0])
        cause = (
            error["msg"].removeprefix("Value error, ").replace("valid tuple", "list of op names")
        )
        raise OptionError(f"Option {_PREFIX}{name} is {ours[name]!r}. {cause}") from None


def validated(options: Mapping[str, Any]) -> dict[str, Any]:
    """Or a bad option would reach the user wrapped in Dynamo's error."""
    ours, theirs = split(options)
    try:
        torch_private.inductor_settings(ours.mode, theirs)
    except RuntimeError as problem:
        raise OptionError(str(problem).partition(", known options")[0]) from None
    return dict(options)

"""The `mylib.*` keys of `torch.compile(options=...)`."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator

from mylib.registry import catalog
from mylib.registry.op import FusedOp

_PREFIX = "mylib."


class OptionError(ValueError):
    """The user's own mistake, so it is raised and nothing falls back."""


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    select: Literal["auto", "rules", "always"] = "auto"
    disable: tuple[str, ...] = ()
    only: tuple[str, ...] | None = None
    strict: bool = False
    mode: str | None = None

    @field_validator("disable", "only")
    @classmethod
    def _full_names(cls, names: tuple[str, ...] | None) -> tuple[str, ...] | None:
        return names and tuple(sorted(catalog.find(name).name for name in names))

    def ops(self) -> list[FusedOp]:
        return [
            member
            for op in catalog.ops()
            if op.name not in self.disable and (self.only is None or op.name in self.only)
            for member in op.family()
        ]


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
            raise OptionError(catalog.unknown("option", key, valid))
    try:
        return Options(**ours), theirs
    except ValidationError as problem:
        error = problem.errors()[0]
        name = str(error["loc"][0])
        cause = (
            error["msg"].removeprefix("Value error, ").replace("valid tuple", "list of op names")
        )
        raise OptionError(f"Option {_PREFIX}{name} is {ours[name]!r}. {cause}") from None

"""Ops and kernels as plain data."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

Kind = Literal["tensor", "float", "int", "axis", "bool", "str"]
Constant = bool | int | float | str | None

# A double underscore or a dot would read as a kernel's suffix in a profile.
_WORDS = r"[A-Za-z][A-Za-z0-9]*(_[A-Za-z0-9]+)*"


class _Spec(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="strings")


class ParameterSpec(_Spec):
    name: str
    kind: Kind
    optional: bool = False
    choices: tuple[Constant, ...] = ()
    keyword_only: bool = False
    required: bool = True
    default: Constant = None


class KernelSpec(_Spec):
    name: str = Field(pattern=f"^{_WORDS}$")
    device: Literal["cpu", "cuda"]
    language: Literal["python", "cpp"]
    dtypes: tuple[str, ...] | None = None
    cudagraph_safe: bool = True


class OpSpec(_Spec):
    name: str = Field(pattern=f"^{_WORDS}::{_WORDS}$")
    doc: str = ""
    parameters: tuple[ParameterSpec, ...]
    outputs: int = Field(ge=1)
    returns_tuple: bool = False
    match: bool = True

    @property
    def namespace(self) -> str:
        return self.name.partition("::")[0]

    @property
    def short_name(self) -> str:
        return self.name.partition("::")[2]

    @property
    def public_name(self) -> str:
        """Without the suffix of a variant, as reports show it."""
        return self.name.partition("__")[0]

    @property
    def function_name(self) -> str:
        """What the op's function is called in a kernel's file. C++ reserves double underscores."""
        return self.short_name.replace("__", "_")

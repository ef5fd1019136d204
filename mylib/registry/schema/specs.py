"""Ops and kernels as plain data."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from mylib.registry.schema.kinds import KINDS, Kind, KindName

BUILT_IN = "mylib"
"""The namespace of the built-in ops."""

Constant = bool | int | float | str | None

# A double underscore or a dot would read as a kernel's suffix in a profile.
_WORDS = r"[A-Za-z][A-Za-z0-9]*(_[A-Za-z0-9]+)*"


class _Spec(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="strings")


class ParameterSpec(_Spec):
    name: str
    kind: KindName
    optional: bool = False
    choices: tuple[Constant, ...] = ()
    keyword_only: bool = False
    required: bool = True
    default: Constant | tuple[int, ...] = None
    length: int | None = None
    """Of a tuple that is not annotated with an ellipsis."""

    @property
    def traits(self) -> Kind:
        return KINDS[self.kind]

    @property
    def is_tensor_list(self) -> bool:
        return self.traits.schema == "Tensor[]"

    @property
    def holds_tensors(self) -> bool:
        return self.traits.matching == "operand"


class KernelSpec(_Spec):
    name: str = Field(pattern=f"^{_WORDS}$")
    device: Literal["cpu", "cuda"]
    language: Literal["python", "cpp"]
    dtypes: tuple[str, ...] | None = None
    cudagraph_safe: bool = True


class OpSpec(_Spec):
    name: str = Field(pattern=rf"^{_WORDS}::{_WORDS}(\.{_WORDS})?$")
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
    def overload(self) -> str:
        return self.name.partition(".")[2]

    @property
    def public_name(self) -> str:
        """Without an overload or a suffix such as `__saving`, as reports show it."""
        return self.name.partition(".")[0].partition("__")[0]

    @property
    def function_name(self) -> str:
        """What the op's function is called in a kernel's file. C++ reserves double underscores."""
        return self.short_name.replace("__", "_").replace(".", "_")

    def with_suffix(self, suffix: str) -> "OpSpec":
        """The suffix goes before the overload."""
        name, dot, overload = self.name.partition(".")
        return self.model_copy(update={"name": name + suffix + dot + overload})

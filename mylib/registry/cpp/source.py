"""Reading a kernel's C++ file: its digest, and its function's signature."""

import inspect
import re
from os import PathLike
from pathlib import Path

from mylib.registry.errors import DeclarationError
from mylib.registry.fingerprint import digest
from mylib.registry.schema.kinds import KINDS
from mylib.registry.schema.specs import OpSpec, ParameterSpec

KIT = Path(__file__).resolve().parents[2] / "kernels" / "kit" / "include"
"""Where `#include <mylib/...>` looks."""

_INCLUDE = re.compile(rb'^\s*#\s*include\s*(?:"([^"]+)"|<(mylib/[^>]+)>)', re.MULTILINE)
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)


def beside_caller(path: str | PathLike[str], frames: int) -> Path:
    """A relative path starts at the module that is so many frames above the one that asks."""
    file = inspect.stack(0)[1 + frames].frame.f_globals.get("__file__")
    return ((Path(file).parent if file else Path.cwd()) / path).resolve()


def source_digest(path: Path) -> str:
    return digest(*sources(path).values())


def sources(path: Path) -> dict[Path, bytes]:
    """The file and every header that it includes in quotes or from the kit, at any depth."""
    texts: dict[Path, bytes] = {}
    waiting = [path]
    while waiting:
        file = waiting.pop().resolve()
        if file not in texts and file.is_file():
            texts[file] = file.read_bytes()
            for quoted, bracketed in _INCLUDE.findall(texts[file]):
                waiting += [file.parent / quoted.decode(), KIT / (quoted or bracketed).decode()]
    return texts


def parameter_list(op: OpSpec) -> str:
    return ", ".join(f"{_cpp_type(p)} {p.name}_" for p in op.parameters)


def result_type(op: OpSpec) -> str:
    tensors = ", ".join(["at::Tensor"] * op.outputs)
    return f"std::tuple<{tensors}>" if op.outputs > 1 else tensors


def _cpp_type(parameter: ParameterSpec) -> str:
    kind = parameter.traits
    return kind.cpp_optional.format(kind.cpp) if parameter.optional else kind.cpp


def require_function(op: OpSpec, path: Path) -> None:
    """Catches a wrong signature now, and not after a build in the middle of a compile."""
    try:
        text = _COMMENT.sub("", path.read_text(errors="replace"))
    except OSError as problem:
        raise DeclarationError(
            f"{op.name}: cannot read the C++ kernel {path} ({problem.strerror}). "
            "A relative path starts at the declaring module."
        ) from None
    definition = rf"\b{op.function_name}\s*\(([^(){{}};]*)\)[^;{{}}()]*\{{"
    found = [listed.split(",") for listed in re.findall(definition, text)]
    if not any(_fits(op, listed) for listed in found):
        parameters = ", ".join(f"{_cpp_type(p)} {p.name}" for p in op.parameters)
        problem_text = "with a signature unlike the reference's" if found else "nowhere"
        raise DeclarationError(
            f"{op.name}: {path} defines `{op.function_name}` {problem_text}. "
            f"Define `{result_type(op)} {op.function_name}({parameters})`."
        )


def _fits(op: OpSpec, listed: list[str]) -> bool:
    if len(listed) != len(op.parameters):
        return False
    for parameter, text in zip(op.parameters, listed, strict=True):
        words = set(re.findall(r"\w+", text))
        is_known_type = any(words.intersection(kind.cpp_words) for kind in KINDS.values())
        is_optional = not words.isdisjoint(("optional", "OptionalIntArrayRef"))
        fits = words.intersection(parameter.traits.cpp_words) and is_optional == parameter.optional
        if is_known_type and not fits:  # an alias is left for the compiler to judge
            return False
    return True

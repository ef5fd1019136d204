"""Reading a kernel's C++ file: its digest, and its function's signature."""

import re
from pathlib import Path

from mylib.registry.errors import DeclarationError
from mylib.registry.fingerprint import digest
from mylib.registry.specs import OpSpec, ParameterSpec

KIT = Path(__file__).resolve().parents[2] / "kernels" / "kit" / "include"
"""Where `#include <mylib/...>` looks."""

_INCLUDE = re.compile(rb'^\s*#\s*include\s*(?:"([^"]+)"|<(mylib/[^>]+)>)', re.MULTILINE)
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)

# For each kind: the type that the dispatcher passes, and the words that may receive it.
_TYPES = {
    "tensor": ("at::Tensor", {"Tensor"}),
    "float": ("double", {"double", "float"}),
    "int": ("int64_t", {"int64_t", "int", "long"}),
    "axis": ("int64_t", {"int64_t", "int", "long"}),
    "bool": ("bool", {"bool"}),
    "str": ("std::string_view", {"string_view"}),
}


def source_digest(path: Path) -> str:
    """Covers the file and every header that it includes in quotes or from the kit, at any depth."""
    texts: dict[Path, bytes] = {}
    waiting = [path]
    while waiting:
        file = waiting.pop().resolve()
        if file not in texts and file.is_file():
            texts[file] = file.read_bytes()
            for quoted, bracketed in _INCLUDE.findall(texts[file]):
                waiting += [file.parent / quoted.decode(), KIT / (quoted or bracketed).decode()]
    return digest(*texts.values())


def parameter_list(op: OpSpec) -> str:
    return ", ".join(f"{_cpp_type(p)} {p.name}_" for p in op.parameters)


def result_type(op: OpSpec) -> str:
    tensors = ", ".join(["at::Tensor"] * op.outputs)
    return f"std::tuple<{tensors}>" if op.outputs > 1 else tensors


def _cpp_type(parameter: ParameterSpec) -> str:
    name = _TYPES[parameter.kind][0]
    name = f"std::optional<{name}>" if parameter.optional else name
    return f"const {name}&" if parameter.kind == "tensor" else name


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
        is_known_type = any(words & accepted for _, accepted in _TYPES.values())
        fits = words & _TYPES[parameter.kind][1] and ("optional" in words) == parameter.optional
        if is_known_type and not fits:  # an alias is left for the compiler to judge
            return False
    return True

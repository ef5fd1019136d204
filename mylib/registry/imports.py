"""The source of the modules that a function imports in its body, found without importing them."""

import contextlib
import dis
import functools
import hashlib
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import CodeType, FunctionType

LIBRARIES = {"torch", "numpy", "triton", *sys.stdlib_module_names}
_INSTALLED = {"site-packages", "dist-packages"}
_BY_STRING = {"import_module", "__import__"}
_IMPORT_NAME = dis.opmap["IMPORT_NAME"]


def imported_sources(function: FunctionType) -> list[str]:
    package = function.__globals__.get("__package__") or ""
    return sources(_imports(function.__code__, package), function.__module__ or "")


def sources(modules: Iterable[str], importer: str) -> list[str]:
    """A checksum of each module, and of those that it imports in turn.

    The imports of another installed package are not followed: they could be thousands of files.
    """
    names, home = list(modules), importer.partition(".")[0]
    checksums = []
    for name in names:
        top = name.partition(".")[0]
        spec = None if top in LIBRARIES or top == "mylib" else _find(name)
        if spec is None or not spec.has_location or spec.origin is None:
            continue
        file = Path(spec.origin)
        follow = top == home or _INSTALLED.isdisjoint(file.parts)
        with contextlib.suppress(OSError):
            status = file.stat()
            version = status.st_ctime_ns, status.st_mtime_ns, status.st_size
            parent = name if spec.submodule_search_locations else name.rpartition(".")[0]
            checksum, further = _read(file, version, parent, follow)
            checksums.append(checksum)
            names += [other for other in further if other not in names]
    return checksums


def code_within(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_within(constant)


@functools.cache
def _read(file: Path, version: object, package: str, follow: bool) -> tuple[str, tuple[str, ...]]:
    source = file.read_bytes()
    further: tuple[str, ...] = ()
    if follow and file.suffix == ".py":
        with contextlib.suppress(SyntaxError, ValueError):  # the import itself will report it
            further = _imports(compile(source, file, "exec", dont_inherit=True), package)
    return hashlib.sha256(source).hexdigest(), further


@functools.lru_cache(maxsize=4096)
def _imports(code: CodeType, package: str) -> tuple[str, ...]:
    """Full names, with those of their parents. Some will turn out to be no modules."""
    found = []
    for name in (name for inner in code_within(code) for name in _spelled(inner)):
        with contextlib.suppress(ImportError):
            parts = importlib.util.resolve_name(name, package).split(".")
            found += [".".join(parts[: end + 1]) for end in range(len(parts))]
    return tuple(dict.fromkeys(found))


def _spelled(code: CodeType) -> Iterator[str]:
    if _BY_STRING.intersection(code.co_names):
        yield from (text for text in code.co_consts if isinstance(text, str))
    if _IMPORT_NAME in code.co_code[::2]:
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opcode == _IMPORT_NAME:
                module = "." * level.argval + step.argval
                yield module
                prefix = f"{module}." if step.argval else module
                yield from (prefix + member for member in members.argval or ())


def _find(name: str) -> ModuleSpec | None:
    """Given a dotted name, `find_spec` would import the parents."""
    parent, _, last = name.rpartition(".")
    if not last.isidentifier():
        return None
    if not parent:
        with contextlib.suppress(ImportError, ValueError):
            return importlib.util.find_spec(name)
        return None
    folders = getattr(_find(parent), "submodule_search_locations", None)
    return PathFinder.find_spec(last, list(folders)) if folders else None

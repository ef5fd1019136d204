"""A `torch.compile` backend with a registry of fused ops."""

import importlib
from typing import TYPE_CHECKING, Any

from mylib import kit, ops
from mylib.registry.declare.op import fused_op
from mylib.registry.definition.matcher import Found, Term
from mylib.registry.errors import BuildError, DeclarationError, FallbackWarning
from mylib.registry.schema.signature import Axis

if TYPE_CHECKING:
    from mylib.integrations import compile, status, uncompile
    from mylib.integrations.gguf import load_gguf
    from mylib.tools.bench import bench
    from mylib.tools.check import check
    from mylib.tools.explain import explain
    from mylib.tools.profile import profile
    from mylib.tools.verify import verify

__all__ = [
    "Axis",
    "BuildError",
    "DeclarationError",
    "FallbackWarning",
    "Found",
    "Term",
    "bench",
    "check",
    "compile",
    "explain",
    "fused_op",
    "kit",
    "load_gguf",
    "ops",
    "profile",
    "status",
    "uncompile",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name in ("bench", "check", "explain", "profile", "verify"):  # they import Inductor
        return getattr(importlib.import_module(f"mylib.tools.{name}"), name)
    if name in ("compile", "status", "uncompile"):
        return getattr(importlib.import_module("mylib.integrations"), name)
    if name == "load_gguf":
        return importlib.import_module("mylib.integrations.gguf").load_gguf
    raise AttributeError(f"module 'mylib' has no attribute {name!r}")

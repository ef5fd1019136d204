"""An outline as an op's declaration."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch import fx

from mylib.compile_backend import torch_private
from mylib.compile_backend.form.normalize import op_name
from mylib.registry.text import printable
from mylib.tools.scaffold.outline import CAST, Outline, arguments, is_elementwise

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
_POSITIVE = ("log", "log2", "log10", "log1p", "sqrt", "rsqrt", "div", "reciprocal")
_TEMPLATE = """\
# From: {origin}
import torch
from torch import Tensor

import mylib


def examples():
    example = (
{example}
    )
    return [example]


@mylib.fused_op("mine::{name}", examples=examples)
def {name}({parameters}) -> Tensor:
{body}


def supports({names}):
    return [{kind} for tensor in [{names}]] == {kinds}


{name}.cpp_kernel("{name}.cpp", dtypes=[{dtype}], supports=supports)
"""


def source(outline: Outline, origin: str) -> str:
    values = {outline.names[node]: node.meta["val"] for node in outline.inputs}
    *steps, result = outline.nodes
    lines = [f"{outline.names[node]} = {_expression(node, outline)}" for node in steps]
    is_positive = any(op_name(node) in _POSITIVE for node in outline.nodes)
    has_axes = not all(map(is_elementwise, outline.nodes))
    examples = zip(outline.shapes, values.values(), strict=True)
    return _TEMPLATE.format(
        origin=printable(origin),
        name=outline.name,
        example="\n".join(f"        {_random(n, x.dtype, is_positive)}," for n, x in examples),
        parameters=", ".join(f"{name}: Tensor" for name in values),
        body="\n".join(f"    {x}" for x in [*lines, f"return {_expression(result, outline)}"]),
        names=", ".join(values),
        kind="(tensor.ndim, tensor.dtype)" if has_axes else "tensor.dtype",
        kinds=[(x.ndim, x.dtype) if has_axes else x.dtype for x in values.values()],
        dtype=values["x"].dtype,
    )


def _random(shape: tuple[int, ...], dtype: torch.dtype, is_positive: bool) -> str:
    if not dtype.is_floating_point:
        return f"torch.randint(2, {shape}, dtype={dtype})"
    call = f"({shape})" if dtype == torch.float32 else f"({shape}, dtype={dtype})"
    return f"torch.rand{call} + 0.5" if is_positive else f"torch.randn{call}"


def _expression(node: fx.Node, outline: Outline) -> str:
    args, kwargs = arguments(node)
    given = [_value(x, outline) for x in args]
    if node.target is operator.getitem:
        return f"{given[0]}[{given[1]}]"
    if op_name(node) == CAST:
        return f"{given[0]}.to({given[1]})"
    if op_name(node) in _INFIX and len(args) == 2 and not kwargs:
        return f" {_INFIX[op_name(node)]} ".join(given)
    given += [f"{key}={_value(x, outline)}" for key, x in kwargs.items()]
    function = f"torch.{op_name(node)}" if _is_public(node) else f"torch.ops.{node.target}"
    return f"{function}({', '.join(given)})"


def _is_public(node: fx.Node) -> bool:
    """Whether torch's function of that name calls the same op for these arguments."""
    called = []

    def note(op: Any, args: Any, kwargs: Any) -> Any:
        called.append(op)
        return op(*args, **kwargs)

    with torch_private.fresh_fake_mode():
        args, kwargs = fx.map_arg(arguments(node), lambda x: torch_private.at_hint(x.meta["val"]))
        try:
            with torch_private.observing_ops(note):
                getattr(torch, op_name(node))(*args, **kwargs)
        except (AttributeError, TypeError, RuntimeError):
            return False
    return [op for op in called if op.namespace != "prim"] == [node.target]


def _value(value: Any, outline: Outline) -> str:
    if isinstance(value, fx.Node):
        return outline.names[value]
    if isinstance(value, list | tuple):
        return f"[{', '.join(_value(x, outline) for x in value)}]"
    if isinstance(value, torch.device):
        return "x.device"
    if isinstance(value, float) and not math.isfinite(value):
        return str(value).replace("inf", "torch.inf").replace("nan", "torch.nan")
    return repr(value)

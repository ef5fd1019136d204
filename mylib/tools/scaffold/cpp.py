"""An outline as a C++ kernel: a vector loop for its last elementwise steps, ATen for the rest."""

from __future__ import annotations

import math
import operator
import re
from typing import Any

import torch
from torch import fx

from mylib.compile_backend import torch_private
from mylib.compile_backend.form.normalize import op_name
from mylib.tools import torch_private as tools_private
from mylib.tools.errors import BadInput
from mylib.tools.scaffold.outline import CAST, Outline, arguments

_METHODS = "abs cos erf exp expm1 log log1p neg reciprocal rsqrt sin sqrt tanh"
_VECTORS = {name: f"{{}}.{name}()" for name in _METHODS.split()} | {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "maximum": "at::vec::maximum({}, {})",
    "minimum": "at::vec::minimum({}, {})",
    "relu": "at::vec::maximum({}, Vec(0.f))",
    "sigmoid": "Vec(1.f) / (Vec(1.f) + {}.neg().exp())",
}
_DTYPES = {
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.float32: "Float",
    torch.float64: "Double",
    torch.bool: "Bool",
    torch.uint8: "Byte",
    torch.int8: "Char",
    torch.int32: "Int",
    torch.int64: "Long",
}
_CONSTANTS = {dtype: f"at::k{name}" for dtype, name in _DTYPES.items()} | {
    None: "std::nullopt",
    torch.strided: "at::kStrided",
    torch.contiguous_format: "at::MemoryFormat::Contiguous",
    torch.preserve_format: "at::MemoryFormat::Preserve",
    torch.channels_last: "at::MemoryFormat::ChannelsLast",
}
_TEMPLATE = """\
// A kernel to start from. Each call of ATen makes a pass over memory: write those as loops too.
#include <ATen/Parallel.h>
#include <ATen/ScalarOps.h>
#include <ATen/ops/broadcast_tensors.h>
{headers}#include <ATen/cpu/vec/vec.h>

at::Tensor {name}({parameters}) {{
  using Vec = at::vec::Vectorized<float>;
{body}
  return {result}.contiguous();
}}
"""
_LOOP = """\
auto operands = at::broadcast_tensors({{{operands}}});
for (at::Tensor& operand : operands) operand = operand.contiguous();
const at::Tensor {out} = operands[0].new_empty(operands[0].sizes());
{pointers}
float* const out = {out}.data_ptr<float>();
at::parallel_for(0, {out}.numel(), 1 << 14, [&](int64_t begin, int64_t end) {{
  for (int64_t i = begin; i < end; i += Vec::size()) {{
    const int64_t count = std::min<int64_t>(Vec::size(), end - i);
{steps}
    {out}.store(out + i, count);
  }}
}});"""


def source(outline: Outline) -> str:
    looped, names, lines = _looped(outline.nodes), outline.names, []
    for node in outline.nodes:
        if node not in looped:
            lines.append(f"const auto {names[node]} = {_call(node, names)};")
        elif node is looped[-1]:
            lines += _loop(looped, names).split("\n")
    called = {op_name(x) for x in outline.nodes if x not in looped} - {"getitem", CAST}
    return _TEMPLATE.format(
        headers="".join(f"#include <ATen/ops/{name}_ops.h>\n" for name in sorted(called)),
        name=outline.name,
        parameters=", ".join(f"const at::Tensor& {names[node]}" for node in outline.inputs),
        body="\n".join(f"  {line}" for line in lines),
        result=names[outline.nodes[-1]],
    )


def _looped(nodes: list[fx.Node]) -> list[fx.Node]:
    """The last elementwise step of floats, and those of its shape that only it needs."""
    looped: list[fx.Node] = []
    for node in filter(_has_vectors, reversed(nodes)):
        is_alike = looped and _shape(node) == _shape(looped[0])
        if not looped or (is_alike and all(user in looped for user in node.users)):
            looped.append(node)
    return looped[::-1]


def _shape(node: fx.Node) -> Any:
    return torch_private.hint(tuple(node.meta["val"].shape))


def _has_vectors(node: fx.Node) -> bool:
    args, kwargs = arguments(node)
    if kwargs or _VECTORS.get(op_name(node), "").count("{}") != len(args):
        return False
    tensors = [x.meta["val"] for x in (node, *args) if isinstance(x, fx.Node)]
    return all(x.dtype == torch.float32 for x in tensors)


def _loop(nodes: list[fx.Node], names: dict[fx.Node, str]) -> str:
    def vector(value: Any) -> str:
        return names[value] if isinstance(value, fx.Node) else f"Vec(float({_number(value)}))"

    read = (x for node in nodes for x in arguments(node)[0] if isinstance(x, fx.Node))
    operands = [names[x] for x in dict.fromkeys(read) if x not in nodes]
    steps = {name: f"Vec::loadu({name}_data + i, count)" for name in operands}
    for node in nodes:
        steps[names[node]] = _VECTORS[op_name(node)].format(*map(vector, arguments(node)[0]))
    return _LOOP.format(
        operands=", ".join(operands),
        out=names[nodes[-1]],
        pointers="\n".join(
            f"const float* const {name}_data = operands[{i}].const_data_ptr<float>();"
            for i, name in enumerate(operands)
        ),
        steps="\n".join(f"    const Vec {name} = {text};" for name, text in steps.items()),
    )


def _call(node: fx.Node, names: dict[fx.Node, str]) -> str:
    args, kwargs = arguments(node)
    if node.target is operator.getitem:
        is_list = tools_private.returns_a_list(args[0].target)
        return (
            f"{names[args[0]]}[{args[1]}]" if is_list else f"std::get<{args[1]}>({names[args[0]]})"
        )
    if op_name(node) == CAST:
        return f"{names[args[0]]}.to({_argument(args[1], '', names)})"
    kinds = tools_private.parameter_kinds(node.target)
    values = torch_private.arguments_by_name(node.target, args, kwargs).values()
    given = (_argument(value, kind, names) for value, kind in zip(values, kinds, strict=True))
    struct = str(node.target).removeprefix("aten.").removesuffix(".default").replace(".", "_")
    return f"at::_ops::{struct}::call({', '.join(given)})"


def _argument(value: Any, kind: str, names: dict[fx.Node, str]) -> str:
    """`kind` is the schema's."""
    if isinstance(value, fx.Node):
        return names[value]
    if isinstance(value, list | tuple):
        items = ", ".join(_argument(x, "", names) for x in value)
        if "Tensor" in kind:
            return f"at::TensorList{{{items}}}"
        numbers = f"std::vector<{'double' if 'float' in kind else 'int64_t'}>{{{items}}}"
        return f"c10::fromIntArrayRefSlow({numbers})" if "SymInt" in kind else numbers
    if isinstance(value, bool | int | float):
        if "Tensor" in kind:
            return f"at::native::wrapped_scalar_tensor({_number(value)})"
        named = re.search("ScalarType|Layout|MemoryFormat", kind)
        return f"at::{named[0]}({value})" if named else _number(value)
    if isinstance(value, torch.device):
        return "x.device()"
    if isinstance(value, str) and re.fullmatch(r"\w*", value):
        return f'"{value}"'
    if value not in _CONSTANTS:
        raise BadInput(f"The region has the argument {value!r}, which mylib cannot write as C++.")
    return _CONSTANTS[value]


def _number(value: Any) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return str(value).replace("inf", "INFINITY").replace("nan", "NAN")
    return str(value).lower()

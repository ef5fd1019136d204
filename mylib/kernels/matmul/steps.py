"""The product with any weight format and any steps."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, get_args

import torch
from torch import Tensor, randn

from mylib.kernels.kit import steps as kit
from mylib.kernels.kit.activations import Gating
from mylib.kernels.kit.autocast import lowered
from mylib.kernels.kit.cuda import only_if_timed, triton_kernel, why_not_in_triton
from mylib.kernels.kit.rules import FLOATS, both, why_no_features
from mylib.kernels.matmul import formats, rules, walks
from mylib.kernels.matmul.formats import examples
from mylib.registry.declare.op import FusedOp, fused_op
from mylib.registry.schema.signature import Arguments
from mylib.registry.steps.syntax import parse


def _float(features: int = 50) -> list[Tensor]:
    return [randn(features, 64)]


def _int8(features: int = 50) -> list[Tensor]:
    return [randn(features, 64).mul(30).char(), randn(features, 2) / 30]


def _example(weight: list[Tensor], format: str) -> tuple[Any, ...]:
    operands = [randn(50), randn(2, 1, 50), randn(2, 19, 50)]
    return randn(2, 19, 64), weight, "h = relu(x + a0); h * h * a1 + a2", operands, format


def product(
    x: Tensor,
    weight: Sequence[Tensor],
    steps: str = "x",
    operands: Sequence[Tensor] = (),
    format: str = "float",
) -> Tensor:
    """`steps` of `x @ weight.T`. The weight is a list of the tensors that its format has."""
    return kit.apply(steps, formats.named(format).multiply(x, weight), operands)


linear = fused_op("mylib::linear.steps", examples=lambda: [_example(_float(), "float")])(product)
int8_linear = fused_op("mylib::int8_linear.steps", examples=lambda: [_example(_int8(), "int8")])(
    product
)


@fused_op(
    "mylib::gated_linear.steps",
    examples=lambda: [
        (randn(19, 64), make(), make(), "silu(x + a0) * y", [randn(50)], format)
        for make, format in ((_float, "float"), (_int8, "int8"))
    ],
)
def gated_linear(
    x: Tensor,
    gate_weight: Sequence[Tensor],
    up_weight: Sequence[Tensor],
    steps: str,
    operands: Sequence[Tensor] = (),
    format: str = "float",
) -> Tensor:
    """`steps` of two products with one input. They call the gate's `x` and the other `y`."""
    gate, up = (formats.named(format).multiply(x, weight) for weight in (gate_weight, up_weight))
    return kit.apply(steps, gate, operands, y=up)


@fused_op(
    "mylib::qkv_linear.steps",
    examples=lambda: [
        (
            randn(19, 64),
            make(),
            make(7),
            make(7),
            "x / 8",
            "x + a0",
            "x",
            [],
            [randn(7)],
            [],
            format,
        )
        for make, format in ((_float, "float"), (_int8, "int8"))
    ],
)
def qkv_linear(
    x: Tensor,
    q_weight: Sequence[Tensor],
    k_weight: Sequence[Tensor],
    v_weight: Sequence[Tensor],
    q_steps: str = "x",
    k_steps: str = "x",
    v_steps: str = "x",
    q_operands: Sequence[Tensor] = (),
    k_operands: Sequence[Tensor] = (),
    v_operands: Sequence[Tensor] = (),
    format: str = "float",
) -> tuple[Tensor, Tensor, Tensor]:
    """Three products that share their input, each with steps of its own."""
    return (
        product(x, q_weight, q_steps, q_operands, format),
        product(x, k_weight, k_steps, k_operands, format),
        product(x, v_weight, v_steps, v_operands, format),
    )


def _outputs(arguments: Sequence[Any]) -> list[tuple[Sequence[Any], str, Sequence[Tensor]]]:
    """For each output of any of these ops: its weights, its steps and their operands."""
    middle = arguments[1:-1]
    if len(middle) == 9:
        return [([middle[i]], middle[3 + i], middle[6 + i]) for i in range(3)]
    return [(middle[:-2], middle[-2], middle[-1])]


def _shape(arguments: Sequence[Any], weights: Sequence[Any]) -> tuple[int, ...]:
    return (*arguments[0].shape[:-1], formats.named(arguments[-1]).features(weights[0]))


def _why_unfit(*arguments: Any) -> str | None:
    x, format = arguments[0], formats.named(arguments[-1])
    for weights, steps, operands in _outputs(arguments):
        for weight in weights:
            if reason := why_no_features(x) or format.why_not(x, weight):
                return reason
        if format.features(weights[0]) != format.features(weights[-1]):
            return "the weights differ in shape"
        shape = _shape(arguments, weights)
        if reason := kit.why_unfit(steps, shape, operands, "xy"[: len(weights)]):
            return reason
    return None


def supports(*arguments: Any) -> bool | str:
    if reason := _why_unfit(*arguments):
        return reason
    reasons = (
        kit.why_too_long(steps, _shape(arguments, weights))
        for weights, steps, _ in _outputs(arguments)
    )
    return next(filter(None, reasons), True)


def _builds(*arguments: Any) -> bool | str:
    if reason := formats.why_not_built(arguments[-1]):
        return reason
    reasons = (kit.why_not_built(steps) for _, steps, _ in _outputs(arguments))
    return next(filter(None, reasons), True)


def is_in_triton(*arguments: Any) -> bool | str:
    if reason := formats.why_not_in_triton(arguments[-1]):
        return reason
    reasons = (why_not_in_triton(steps) for _, steps, _ in _outputs(arguments))
    return next(filter(None, reasons), True)


def _has_basic_steps(arguments: Arguments) -> bool:
    """Those of the short signatures: additions, a named activation, and a gate."""
    formats_with_one = ("float", "int8") if "weight" in arguments else ("float",)
    texts = [text for name, text in arguments.items() if name.endswith("steps")]
    calls = [call.name for text in texts for call in parse(text).calls]
    others = [name for name in calls if name not in ("add", *get_args(Gating))]
    gate = ["mul"] if "gate_weight" in arguments else []
    return arguments["format"] in formats_with_one and others == gate


def _declare_fake(op: FusedOp) -> None:
    """The reference would trace every step."""

    @op.fake
    def _(*arguments: Any) -> Any:
        x = arguments[0]
        if _why_unfit(*arguments) or x.dtype not in FLOATS:
            results = op.reference(*arguments)
            return [
                y.new_empty(y.shape) for y in ([results] if torch.is_tensor(results) else results)
            ]
        return [
            x.new_empty(_shape(arguments, weights), dtype=kit.dtype_of(steps, x.dtype))
            for weights, steps, _ in _outputs(arguments)
        ]


def _declare_samples(op: FusedOp) -> None:
    @op.samples
    def _(*arguments: Any) -> dict[str, Any]:
        named = zip((p.name for p in op.spec.parameters), arguments, strict=True)
        weights = {name: parts for name, parts in named if name.endswith("weight")}
        return formats.gguf.samples(arguments[-1], weights)


def _declare_autocast(op: FusedOp) -> None:
    """As for `F.linear` of the decoded weight. Before its scale, a product may overflow float16."""

    @op.autocast
    def _(*arguments: Any) -> dict[str, Any]:
        named = zip((p.name for p in op.spec.parameters), arguments, strict=True)
        weights = [(name, parts) for name, parts in named if name.endswith("weight")]
        return lowered(x=arguments[0]) | {
            name: [lowered(part=part).get("part", part) for part in parts]
            for name, parts in weights
            if arguments[-1] == "float"
        }


# Only a backward pass has transposed formats, and it multiplies by one weight at a time.
for _op, _walk, _after_x, _formats in (
    (linear, walks.linear, lambda w: (w, "x", []), ".*"),
    (int8_linear, walks.int8_linear, lambda w: (w, "x", []), "int8"),
    (gated_linear, walks.gated_linear, lambda w: (w, w, "x * y", []), "[^.]*"),
    (qkv_linear, walks.qkv_linear, lambda w: (w, w, w, "x", "x", "x", [], [], []), "float|int8"),
):
    _op.extensions, _op.has_basic_steps = formats.added, _has_basic_steps
    _declare_fake(_op)
    _declare_samples(_op)
    _declare_autocast(_op)
    for _anchor in formats.anchors():
        _op.matcher(anchor=_anchor, yields=True)(_walk)
    _op.cpp_kernel(
        "linear.cpp",
        dtypes=FLOATS,
        supports=both(supports, _builds),
        profitable=lambda *arguments: rules.profitable(arguments[0], arguments[1][0]),
    )
    triton_kernel(
        _op,
        "matmul.triton_linear",
        supports=both(supports, is_in_triton),
        profitable=only_if_timed,
        examples=functools.partial(examples.calls, _after_x, _formats),
    )

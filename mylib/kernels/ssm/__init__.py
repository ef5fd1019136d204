"""Layers that keep a matrix of state for each head: Mamba-2 and the gated delta rule."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, rand, randn

from mylib.kernels.kit.cuda import must_beat_inductor, only_if_timed, triton_kernel
from mylib.kernels.kit.formulas import wide
from mylib.kernels.kit.rules import FLOATS
from mylib.kernels.ssm import formulas, matchers, rules
from mylib.registry.declare.op import FusedOp, fused_op

__all__ = ["gated_delta", "state_space"]

_STATE = "batch heads width size"
_DELTA_STATE = "batch heads size width"


def _space_example(*length: int, size: int = 20) -> list[Any]:
    x, dt = randn(2, *length, 4, 24), rand(2, *length, 4, *[24][len(length) :]) / 4
    return [x, dt, -rand(4), randn(2, *length, 2, size), randn(2, *length, 2, size)]


def _space_sizes(x: Any, dt: Any, A: Any, B: Any, C: Any, D: Any, initial: Any, chunk: int) -> Any:
    rules.require_chunk(chunk)
    return rules.sizes_of(
        x=(x, "batch length heads width"),
        dt=(dt, "batch length heads"),
        A=(A, "heads"),
        B=(B, "batch length groups size"),
        C=(C, "batch length groups size"),
        D=(D, "heads"),
        initial=(initial, _STATE),
    )


@fused_op(
    "mylib::state_space", examples=lambda: [(*_space_example(37), randn(4), randn(2, 4, 24, 20))]
)
def state_space(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    initial: Tensor | None = None,
    chunk: int = 64,
) -> tuple[Tensor, Tensor]:
    """Mamba-2: `S = exp(dt * A) * S + dt * outer(x, B)` and `y = S @ C + D * x` at each step.

    Gives `y` and the last state. `x` is [batch, length, heads, width], `B` and `C` are
    [batch, length, groups, size], and a state is [batch, heads, width, size]. `chunk` is for the
    reference, and changes only its rounding.
    """
    _space_sizes(x, dt, A, B, C, D, initial, chunk)
    return formulas.state_space(x, dt, A, B, C, D, initial, chunk)


def _space_step_sizes(x: Any, dt: Any, A: Any, B: Any, C: Any, state: Any, D: Any) -> Any:
    return rules.sizes_of(
        x=(x, "batch heads width"),
        dt=(dt, "batch heads width"),
        A=(A, "heads"),
        B=(B, "batch groups size"),
        C=(C, "batch groups size"),
        state=(state, _STATE),
        D=(D, "heads"),
    )


@fused_op(
    "mylib::state_space.step", examples=lambda: [(*_space_example(), randn(2, 4, 24, 20), randn(4))]
)
def state_space_step(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, state: Tensor, D: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """One token. There is no axis of length, and `dt` has the shape of `x`."""
    _space_step_sizes(x, dt, A, B, C, state, D)
    return formulas.state_space_step(x, dt, A, B, C, state, D)


def _delta_example(*length: int, size: int = 20) -> list[Any]:
    query, key = (randn(2, 3, *length, size) / size**0.5 for _ in range(2))
    rest = randn(2, 3, *length, 24), -rand(2, 3, *length) / 4, rand(2, 3, *length)
    return [query, key, *rest, randn(2, 3, size, 24)]


def _delta_sizes(*arguments: Any) -> Any:
    query, key, value, log_decay, beta, state, *chunk = arguments
    rules.require_chunk(min(chunk, default=1))
    steps = "batch heads length" if chunk else "batch heads"
    return rules.sizes_of(
        query=(query, f"{steps} size"),
        key=(key, f"{steps} size"),
        value=(value, f"{steps} width"),
        log_decay=(log_decay, steps),
        beta=(beta, steps),
        **{"initial" if chunk else "state": (state, _DELTA_STATE)},
    )


@fused_op("mylib::gated_delta", examples=lambda: [_delta_example(37)])
def gated_delta(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    initial: Tensor | None = None,
    chunk: int = 64,
) -> tuple[Tensor, Tensor]:
    """`S *= exp(log_decay)`, `S += beta * outer(key, value - key @ S)` and `y = query @ S`.

    Gives `y` for each step, and the last state. The first three are [batch, heads, length, ...],
    and a state is [batch, heads, key's size, value's width]. Nothing is scaled or normalised.
    `chunk` is for the reference, and changes only its rounding.
    """
    _delta_sizes(query, key, value, log_decay, beta, initial, chunk)
    return formulas.gated_delta(query, key, value, log_decay, beta, initial, chunk)


@fused_op("mylib::gated_delta.step", examples=lambda: [_delta_example()])
def gated_delta_step(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """One token. There is no axis of length."""
    _delta_sizes(query, key, value, log_decay, beta, state)
    return formulas.gated_delta_step(query, key, value, log_decay, beta, state)


def _space_samples(dt: Tensor, A: Tensor) -> dict[str, Tensor]:
    return {"dt": rand(dt.shape) / 4, "A": -rand(A.shape)}


def _delta_samples(key: Tensor, log_decay: Tensor, beta: Tensor) -> dict[str, Tensor]:
    unit = torch.nn.functional.normalize(randn(key.shape), dim=-1)
    return {"key": unit, "log_decay": -rand(log_decay.shape) / 4, "beta": rand(beta.shape)}


def _declare(op: FusedOp, sizes_of: Callable[..., Any], anchor: str, walk: Any) -> None:
    is_delta, names = sizes_of is _delta_sizes, [p.name for p in op.spec.parameters]

    @op.fake
    def _(*arguments: Any) -> tuple[Tensor, Tensor]:
        sizes, like = sizes_of(*arguments), arguments[2 * is_delta]
        state = arguments[names.index("state")] if "state" in names else wide(like)
        shape = [sizes[axis] for axis in (_DELTA_STATE if is_delta else _STATE).split()]
        return like.new_empty(like.shape), state.new_empty(shape)

    def in_cpp(*arguments: Any) -> bool | str:
        return rules.why_unfit(sizes_of(*arguments), *arguments) or True

    def in_triton(*arguments: Any) -> bool | str:
        return rules.why_too_wide(sizes_of(*arguments)) or in_cpp(*arguments)

    def wide_examples() -> list[Any]:
        length = [100] * ("chunk" in names)
        make = _delta_example if is_delta else _space_example
        state = [] if is_delta or length else [0]
        return [
            (*make(*length, size=size), *(randn(2, 4, 24, size) for _ in state))
            for size in (128, rules.WIDEST_KEY_IN_TRITON)
        ]

    op.autocast(lambda *_: {})  # a state is no place for half precision
    op.samples(_delta_samples if is_delta else _space_samples)
    op.matcher(anchor=anchor, traced=True)(walk)
    op.cpp_kernel(
        "state.cpp", dtypes=FLOATS, supports=in_cpp, profitable=lambda *_: True, timed=False
    )
    triton_kernel(
        op,
        "ssm.triton_state",
        supports=in_triton,
        # The delta rule's single step has no matmul to be timed against.
        profitable=must_beat_inductor if op is gated_delta_step else only_if_timed,
        examples=wide_examples,
    )


_declare(state_space, _space_sizes, "cumsum", matchers.state_space)
_declare(state_space_step, _space_step_sizes, "exp", matchers.state_space_step)
_declare(gated_delta, _delta_sizes, "linalg_solve_triangular", matchers.gated_delta)
_declare(gated_delta_step, _delta_sizes, "exp", matchers.gated_delta_step)


def _as_in_eager(name: str, tensors: list[Tensor | None], chunk: int) -> tuple[Tensor, ...]:
    """The C++ kernels ask for this once they have met a value that is not finite."""
    with torch.autocast("cpu", enabled=False):
        results = getattr(formulas, name)(*tensors, chunk)
    return tuple(y.clone(memory_format=torch.contiguous_format) for y in results)


_library = torch.library.Library("mylib_runtime", "FRAGMENT")
_library.define("recurrence(str name, Tensor?[] tensors, int chunk) -> (Tensor, Tensor)")
_library.impl("recurrence", _as_in_eager, "CompositeExplicitAutograd")

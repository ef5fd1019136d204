"""Cross entropy in Triton.

With a product in front, cuBLAS makes the logits of a chunk of tokens, one kernel turns them into
losses and then into their own gradient, and cuBLAS takes that through the product.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mylib.kernels.kit.triton_launch import as_rows, ceil_div, dense, launch, power_of_two
from mylib.kernels.kit.triton_math import INFINITY, LOWEST, exp, load
from mylib.kernels.kit.triton_steps import before_softmax
from mylib.kernels.loss.formulas import Settings
from mylib.kernels.loss.rules import chunk_on_cuda

_WIDEST = 8192


@triton.jit
def _after_steps(
    start: tl.tensor,
    cols: tl.tensor,
    real: tl.tensor,
    own: tl.tuple,
    operands: tl.tuple,
    STEPS: tl.constexpr,
) -> tl.tuple:
    """The logits and their derivative. `own` is the label and its logit."""
    values, slope = tl.where(cols == own[0], own[1], load(start + cols, real)), 1.0
    if STEPS is not None:
        values, slope = STEPS(values, [tl.load(x).to(tl.float32) for x in operands], g=1.0)
    return values, slope


@triton.jit
def _unrounded(
    factors: tl.tuple, row: tl.tensor, label: tl.tensor, valid: tl.tensor, COLS: tl.constexpr
) -> tl.tensor:
    """The label's logit in float32. The roundings of the others average out, but not this one."""
    x, x_stride, weight, row_stride, col_stride, width = factors
    sums = tl.zeros([COLS], tl.float32)
    for col in range(0, width, COLS):
        cols = col + tl.arange(0, COLS).to(tl.int64)
        real = valid & (cols < width)
        weights = load(weight + label * row_stride + cols * col_stride, real)
        sums += load(x + row * x_stride + cols, real) * weights
    return tl.sum(sums)


@triton.jit(do_not_specialize=["first", "ignore_index"], debug=True)
def _tokens(
    logits: tl.tensor,
    stride: tl.tensor,
    classes: tl.tensor,
    first: tl.tensor,
    target: tl.tensor,
    class_weight: tl.tensor,
    ignore_index: tl.tensor,
    smoothing: tl.tensor,
    operands: tl.tuple,
    statistics: tl.tensor,
    losses: tl.tensor,
    upstream: tl.tuple,
    gradient: tl.tensor,
    factors: tl.tuple,
    bias: tl.tensor,
    STEPS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """One token for each program. With `losses` it writes `statistics`, and otherwise reads them.

    `losses` receives each token's loss and weight. `upstream` is the gradients, their stride and
    their divisor. `factors` and `bias` are what half-precision logits were computed from.
    """
    row = tl.program_id(0).to(tl.int64)
    token, start, lanes = first + row, logits + row * stride, tl.arange(0, COLS)
    label = tl.load(target + token)
    counted = label != ignore_index
    valid = counted & (label >= 0) & (label < classes)
    tl.device_assert(valid | ~counted, "a target of cross_entropy is out of bounds")
    if factors is None:
        logit = load(start + label, valid)
    else:
        logit = _unrounded(factors, row, label, valid, COLS // 4)
        if bias is not None:
            logit += load(bias + label, valid)
    chosen = tl.where(valid, label, -1).to(tl.int32), logit
    own = tl.where(valid, 1.0, 0.0) if class_weight is None else load(class_weight + label, valid)
    hard, everyone = own, tl.cast(classes, tl.float32)
    if smoothing is not None:
        hard *= 1 - smoothing
        if class_weight is not None:
            everyone *= 0
            for col in range(0, classes, COLS):
                everyone += tl.sum(load(class_weight + col + lanes, col + lanes < classes))

    if losses is None:
        peak, total = tl.load(statistics + 2 * token), tl.load(statistics + 2 * token + 1)
    else:
        picked = _after_steps(start, chosen[0], valid, chosen, operands, STEPS)[0]
        peak, total = tl.cast(LOWEST, tl.float32), tl.cast(0, tl.float32)
        seen, below = total, total
        for col in range(0, classes, COLS):
            real = col + lanes < classes
            values = _after_steps(start, col + lanes, real, chosen, operands, STEPS)[0]
            values = tl.where(real, values, -INFINITY)
            higher = tl.maximum(peak, tl.max(values))
            total = total * exp(peak - higher) + tl.sum(exp(values - higher))
            if smoothing is not None:  # the weighted distances below the peak
                weights = tl.where(real, 1.0, 0.0)
                if class_weight is not None:
                    weights = load(class_weight + col + lanes, real)
                below += tl.where(col > 0, seen * (higher - peak), 0.0)
                below += tl.sum(tl.where(real, weights * (higher - values), 0.0))
                seen += tl.sum(weights)
            peak = higher
        loss = hard * (peak - picked + tl.log(total))
        if smoothing is not None:
            below = tl.where(tl.abs(everyone) == INFINITY, 0.0, below)  # infinity times zero
            loss += smoothing / classes * (below + everyone * tl.log(total))
        tl.store(losses + 2 * token, tl.where(counted, loss, 0.0))
        tl.store(losses + 2 * token + 1, own)
        tl.store(statistics + 2 * token, peak)
        tl.store(statistics + 2 * token + 1, total)

    if gradient is not None:
        factor = tl.where(counted, 1.0, 0.0)
        if upstream is not None:
            given = tl.load(upstream[0] + token * upstream[1]).to(tl.float32)
            factor = tl.where(counted, tl.div_rn(given, tl.load(upstream[2])), 0.0)
        mass = hard if smoothing is None else hard + smoothing / classes * everyone
        mass = tl.div_rn(mass, total)
        tl.debug_barrier()  # the gradient may take the place of the logits
        for col in range(0, classes, COLS):
            real = col + lanes < classes
            values, slope = _after_steps(start, col + lanes, real, chosen, operands, STEPS)
            result = exp(values - peak) * mass - tl.where(col + lanes == chosen[0], hard, 0.0)
            if smoothing is not None:
                weights = 1.0 if class_weight is None else load(class_weight + col + lanes, real)
                result -= smoothing / classes * weights
            tl.store(gradient + row * classes + col + lanes, result * slope * factor, real)


@triton.jit
def _scale(
    sums: tl.tensor,
    grad: tl.tensor,
    divisor: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    COLS: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * COLS + tl.arange(0, COLS)
    total = tl.load(divisor)
    factor = tl.where(total == 0, 0.0, tl.div_rn(tl.load(grad).to(tl.float32), total))
    tl.store(out + at, load(sums + at, at < count) * factor, at < count)


class _Tokens:
    """The labels of one call, and what is known of each token."""

    def __init__(self, target: Tensor, settings: Settings, statistics: Tensor | None) -> None:
        self._target, self._settings = target.contiguous(), settings
        self._losses = None
        if statistics is None:
            self._losses = target.new_empty((*target.shape, 2), dtype=torch.float32)
            statistics = torch.empty_like(self._losses)
        self.statistics = statistics.contiguous()

    def run(
        self,
        logits: Tensor,
        first: int,
        upstream: Any,
        gradient: Tensor | None,
        factors: Any = None,
        bias: Tensor | None = None,
    ) -> None:
        settings, (count, classes) = self._settings, logits.shape
        cols = min(power_of_two(max(classes, 32)), _WIDEST)
        launch(
            _tokens,
            logits.device,
            count,
            logits,
            logits.stride(0),
            classes,
            first,
            self._target,
            dense(settings.class_weight),
            settings.ignore_index,
            settings.label_smoothing or None,
            tuple(settings.operands),
            self.statistics,
            self._losses,
            upstream,
            gradient,
            factors,
            dense(bias),
            None if settings.steps == "x" else before_softmax(settings.steps, logits.dtype, ("x",)),
            cols,
            num_warps=max(cols // 512, 1),
            sanitize_overflow=False,
        )

    def result(self, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        """The loss, the statistics and the divisor."""
        assert self._losses is not None
        reduction, dtype = (
            self._settings.reduction,
            torch.float32 if self._settings.upcast else dtype,
        )
        if reduction == "none":
            loss = self._losses.select(-1, 0).to(dtype, copy=True)
            return loss, self.statistics, self.statistics.new_ones(())
        total, weight = self._losses.view(-1, 2).sum(0, dtype=torch.float64).unbind()
        divisor = weight if reduction == "mean" else torch.ones_like(weight)
        return (total / divisor).to(dtype), self.statistics, divisor.float()


def _upstream(grad: Tensor, divisor: Tensor) -> tuple[Tensor, int, Tensor]:
    return grad.contiguous(), int(grad.ndim > 0), divisor


def cross_entropy_saving_steps(*arguments: Any, needs_grad: Any = None) -> tuple[Tensor, ...]:
    logits, target = arguments[:2]
    tokens = _Tokens(target, Settings.of(arguments), None)
    tokens.run(as_rows(logits), 0, None, None)
    return tokens.result(logits.dtype)


def cross_entropy_steps(*arguments: Any) -> Tensor:
    return cross_entropy_saving_steps(*arguments)[0]


def cross_entropy_backward_steps(
    grads: Any, inputs: Any, outputs: Any, saved: Any, _: Any
) -> Tensor:
    gradient = inputs.logits.new_empty(inputs.logits.shape)
    tokens = _Tokens(inputs.target, Settings.of(inputs), saved[0])
    tokens.run(as_rows(inputs.logits), 0, _upstream(grads[0], saved[1]), gradient)
    return gradient


def _add_product(sums: Tensor, a: Tensor, b: Tensor, first: bool) -> None:
    """`sums` is float32, so that the error does not grow with the number of chunks."""
    beta = 0 if first else 1
    if a.is_cuda and a.dtype != torch.float32 and torch.cuda.is_available():
        torch.addmm(sums, a, b, out_dtype=torch.float32, beta=beta, out=sums)
    else:
        sums.addmm_(a.float(), b.float(), beta=beta)


def _in_chunks(
    arguments: tuple[Any, ...], tokens: _Tokens, upstream: Any, needs_grad: Any
) -> list[Tensor | None]:
    """The float32 gradients of the input, the weight and the bias, as far as they are needed."""
    given, weight, _, bias = arguments[:4]
    x = as_rows(given)
    needed = (needs_grad.x, needs_grad.weight, needs_grad.bias) if needs_grad else [False] * 3
    new = torch.empty if len(x) else torch.zeros
    of_x, of_weight, of_bias = sums = [
        new(own.shape, dtype=torch.float32, device=x.device) if wanted else None
        for own, wanted in zip((given, weight, bias), needed, strict=True)
    ]
    size = chunk_on_cuda(len(x))
    buffer = x.new_empty((min(size, len(x)), len(weight)))
    for first in range(0, len(x), size):
        chunk = x.narrow(0, first, min(size, len(x) - first))
        logits = buffer.narrow(0, 0, len(chunk))
        if bias is None:
            torch.mm(chunk, weight.T, out=logits)
        else:
            torch.addmm(bias, chunk, weight.T, out=logits)
        factors = chunk, chunk.stride(0), weight, *weight.stride(), x.shape[1]
        rounded = (factors, bias) if x.dtype != torch.float32 else ()
        tokens.run(logits, first, upstream, logits if any(needed) else None, *rounded)
        if of_x is not None:
            _add_product(of_x.view(x.shape).narrow(0, first, len(chunk)), logits, weight, True)
        if of_weight is not None:
            _add_product(of_weight, logits.T, chunk, first == 0)
        if of_bias is not None:
            _add_product(of_bias.view(1, -1), logits.new_ones(1, len(chunk)), logits, first == 0)
    return sums


def linear_cross_entropy_saving_steps(*arguments: Any, needs_grad: Any = None) -> Any:
    settings = Settings.of(arguments)
    tokens = _Tokens(arguments[2], settings, None)
    sums = _in_chunks(arguments, tokens, None, None if settings.reduction == "none" else needs_grad)
    loss, _, divisor = tokens.result(arguments[0].dtype)
    return loss, divisor, *sums


def linear_cross_entropy_steps(*arguments: Any) -> Tensor:
    return linear_cross_entropy_saving_steps(*arguments)[0]


def linear_cross_entropy_backward_steps(
    grads: Any, inputs: Any, outputs: Any, saved: Any, needs_grad: Any
) -> Any:
    def finished(sums: Tensor | None) -> Tensor | None:
        if sums is None or inputs.reduction == "none":
            return None if sums is None else sums.to(inputs.x.dtype)
        out = inputs.x.new_empty(sums.shape)
        given = sums.contiguous(), grads[0], saved[0], out, out.numel(), 1024
        launch(_scale, out.device, ceil_div(out.numel(), 1024), *given)
        return out

    found = saved[1:]
    if inputs.reduction == "none":
        tokens = _Tokens(inputs.target, Settings.of(inputs), None)
        found = _in_chunks(inputs, tokens, _upstream(grads[0], saved[0]), needs_grad)
    x, weight, bias = map(finished, found)
    return x, weight, None, bias

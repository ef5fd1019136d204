"""Device functions that the Triton kernels share. They avoid libdevice, for the interpreter."""

import triton
import triton.language as tl

LOWEST = tl.constexpr(-3.4028234663852886e38)
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if PRECISION == "native":
        sums = tl.dot(a, b, sums)
    elif PRECISION == "widened":  # the interpreter multiplies the bits of bfloat16
        sums = tl.dot(a.to(tl.float32), b.to(tl.float32), sums, input_precision="ieee")
    elif PRECISION == "exact":  # Triton's float32 product is one long chain of roundings
        wide = tl.dot(a.to(tl.float64), b.to(tl.float64), sums.to(tl.float64), out_dtype=tl.float64)
        sums = wide.to(sums.dtype)
    else:
        sums = tl.dot(a, b, sums, input_precision=PRECISION)
    return sums


@triton.jit
def load(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """As float32, with zeros outside."""
    return tl.load(pointers, inside, other=0).to(tl.float32)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp2(x * -1.4426950408889634))


@triton.jit
def tanh(x: tl.tensor, EXACT_NEAR_ZERO: tl.constexpr) -> tl.tensor:
    """Within 2e-7. With the series, that bound is relative."""
    y = 1 - 2 / (tl.exp2(x * 2.8853900817779268) + 1)
    if EXACT_NEAR_ZERO:
        square = x * x
        series = (-0.00570493331 * square + 0.0206390414) * square - 0.0537397005
        series = (series * square + 0.133314416) * square - 0.333332807
        y = tl.where(square < 0.390625, x * square * series + x, y)
    return y


@triton.jit
def activate(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    if NAME == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif NAME == "silu":
        x = x * sigmoid(x)
    elif NAME == "gelu":
        x = x * _normal_cdf(x)
    elif NAME == "gelu_tanh":
        x = x * sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))
    return x


@triton.jit
def slope(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    """The derivative of `activate`."""
    if NAME == "relu":
        y = tl.where(x <= 0, 0.0, 1.0)
    elif NAME == "silu":
        y = _gated_slope(x, x)
    elif NAME == "gelu":
        y = _normal_cdf(x) + x * 0.3989422804014327 * exp(-0.5 * x * x)
    else:
        inner = x * (1.5957691216057308 + 0.07135481627260025 * x * x)
        y = _gated_slope(inner, x * (1.5957691216057308 + 0.21406444881780076 * x * x))
    return y


@triton.jit
def _gated_slope(inner: tl.tensor, stretched: tl.tensor) -> tl.tensor:
    """The derivative of `x * sigmoid(inner)`, given `x` times the derivative of `inner`."""
    tail = exp(-tl.abs(inner))
    large = 1 / (1 + tail)
    small = tail * large  # 1 - large, which would cancel
    return stretched * small * large + tl.where(inner < 0, small, large)


@triton.jit
def _normal_cdf(x: tl.tensor) -> tl.tensor:
    """From a fit of the tail's logarithm on [0, 6], as in activations.h. It is cheaper than erf."""
    a = tl.abs(x)
    fit = ((-2.83490726e-6 * a + 3.93776281e-5) * a - 1.86179954e-4) * a - 1.36937015e-4
    fit = (((fit * a + 0.00706342096) * a - 0.0524961799) * a - 0.45920819) * a - 1.15110517
    tail = tl.exp2(fit * a - 1)
    return tl.where(x < 0, tail, 1 - tail)

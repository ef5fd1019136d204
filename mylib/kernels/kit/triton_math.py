"""Device functions that the Triton kernels share. They avoid libdevice, for the interpreter."""

import triton
import triton.language as tl

LOWEST = tl.constexpr(-3.4028234663852886e38)
INFINITY = tl.constexpr(float("inf"))
FOR_PRIMITIVES = (
    *("exp", "expm1", "log1p", "sigmoid", "tanh"),
    *("normal_cdf", "gated_slope", "to_bfloat16", "uniform"),
)
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if PRECISION == "native":
        sums = tl.dot(a, b, sums, out_dtype=sums.dtype)
    elif PRECISION == "widened":  # the interpreter multiplies the bits of bfloat16
        sums = tl.dot(a.to(tl.float32), b.to(tl.float32), sums, input_precision="ieee")
    elif PRECISION == "exact":  # Triton's float32 product is one long chain of roundings
        wide = tl.dot(a.to(tl.float64), b.to(tl.float64), sums.to(tl.float64), out_dtype=tl.float64)
        sums = wide.to(sums.dtype)
    elif PRECISION == "tf32":
        sums = tl.dot(_to_tf32(a), _to_tf32(b), sums, input_precision="tf32")
    else:
        sums = tl.dot(a, b, sums, input_precision=PRECISION)
    return sums


@triton.jit
def _to_tf32(x: tl.tensor) -> tl.tensor:
    """To nearest, as cuBLAS rounds. Tensor cores truncate, which shrinks every product."""
    bits = tl.add(x.to(tl.int32, bitcast=True), 0x1000, sanitize_overflow=False) & -0x2000
    return tl.where(x == x, bits.to(tl.float32, bitcast=True), x)


@triton.jit
def hidden(x: tl.tensor) -> tl.tensor:
    """A matrix as float32 that Triton cannot trace back to its load: see `precision`."""
    return tl.sum(x.to(tl.float32)[:, :, None], 2)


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
def rough_tanh(x: tl.tensor) -> tl.tensor:
    """Within 2e-7, which near zero is no relative bound."""
    return 1 - 2 / (tl.exp2(x * 2.8853900817779268) + 1)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    far, square = rough_tanh(x), x * x
    series = (-0.00570493331 * square + 0.0206390414) * square - 0.0537397005
    series = (series * square + 0.133314416) * square - 0.333332807
    return tl.where(square < 0.390625, x * square * series + x, far)


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    """By Taylor's series where the difference would cancel."""
    series = ((x * (1 / 3628800) + 1 / 362880) * x + 1 / 40320) * x + 1 / 5040
    series = ((((series * x + 1 / 720) * x + 1 / 120) * x + 1 / 24) * x + 1 / 6) * x + 0.5
    return tl.where(tl.abs(x) < 1, x * x * series + x, exp(x) - 1)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """The quotient makes up for the rounding of the sum."""
    total = 1 + x
    return tl.where((total == 1) | (x == INFINITY), x, tl.log(total) * tl.div_rn(x, total - 1))


@triton.jit
def to_bfloat16(x: tl.tensor) -> tl.tensor:
    """The nearest value that bfloat16 holds, as float32."""
    if _INTERPRETED:  # its own cast does not round to the nearest
        bits = x.to(tl.int32, bitcast=True)
        bits = (bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000
        y = tl.where(x == x, bits.to(tl.float32, bitcast=True), x)
    else:
        y = x.to(tl.bfloat16).to(tl.float32)
    return y


@triton.jit
def gated_slope(inner: tl.tensor, stretched: tl.tensor) -> tl.tensor:
    """The derivative of `x * sigmoid(inner)`, given `x` times the derivative of `inner`."""
    tail = exp(-tl.abs(inner))
    large = 1 / (1 + tail)
    small = tail * large  # 1 - large, which would cancel
    return stretched * small * large + tl.where(inner < 0, small, large)


@triton.jit
def normal_cdf(x: tl.tensor) -> tl.tensor:
    """From a fit of the tail's logarithm on [0, 6], as in math.h. It is cheaper than erf."""
    a = tl.abs(x)
    fit = ((-2.83490726e-6 * a + 3.93776281e-5) * a - 1.86179954e-4) * a - 1.36937015e-4
    fit = (((fit * a + 0.00706342096) * a - 0.0524961799) * a - 0.45920819) * a - 1.15110517
    tail = tl.exp2(fit * a - 1)
    return tl.where(x < 0, tail, 1 - tail)


@triton.jit
def uniform(first: tl.tensor, second: tl.tensor, counter: tl.tensor) -> tl.tensor:
    """As in registry/steps/rng.py."""
    bits = _mixed(_word(counter) ^ _word(first * 16777216.0))
    bits = _mixed(tl.add(bits, _word(second * 16777216.0), sanitize_overflow=False))
    return (bits >> 8).to(tl.float32) * (1 / 16777216)


@triton.jit
def _word(x: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(x) < 1073741824, x, 0).to(tl.int32).to(tl.uint32, bitcast=True)


@triton.jit
def _mixed(word: tl.tensor) -> tl.tensor:
    word = tl.mul(word ^ (word >> 16), 0x85EBCA6B, sanitize_overflow=False)
    word = tl.mul(word ^ (word >> 13), 0xC2B2AE35, sanitize_overflow=False)
    return word ^ (word >> 16)

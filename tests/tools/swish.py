"""A user's Triton kernel. Importing it imports Triton."""

import triton
import triton.language as tl


@triton.jit
def swish_kernel(x, y, out, count, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    gate = tl.load(x + at, at < count)
    tl.store(out + at, gate * tl.sigmoid(gate) * tl.load(y + at, at < count), at < count)

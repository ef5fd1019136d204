"""Under Inductor's freezing, a convolution packs its weight once."""

from torch import Tensor, contiguous_format, randn

from mylib.kernels.kit.rules import FLOATS
from mylib.registry.declare.op import fused_op


@fused_op("mylib::conv.frozen_weight", examples=lambda: [(randn(21, 19, 3, 3),)], match=False)
def frozen_weight(weight: Tensor) -> Tensor:
    """A copy that keeps the forms in which `conv` packs it. It must never be written to."""
    if not weight.is_floating_point():
        raise TypeError(f"a weight holds floats, not {weight.dtype}")
    return weight.clone(memory_format=contiguous_format)


frozen_weight.autocast(lambda *_: {})
frozen_weight.cpp_kernel("conv.cpp", dtypes=FLOATS, profitable=lambda *_: True)

"""ATen's convolution and its backward, which oneDNN or cuDNN runs."""

import math
from collections.abc import Sequence

from mylib.registry.definition.library_calls import LibraryCall, Shape


def _windows(operands: Sequence[Shape], result: Shape) -> int:
    """The library may copy each window of the image, as in im2col."""
    image, weight = operands[:2]
    return math.prod(result) // max(result[1], 1) * image[1] * math.prod(weight[2:])


def _windows_in_backward(operands: Sequence[Shape], result: Shape) -> int:
    grad, image, weight = operands[:3]
    return _windows([image, weight], grad)


CALLS = (
    LibraryCall("convolution", channels_last=["input"], workspace=_windows, op="mylib::conv"),
    LibraryCall(
        "convolution_backward",
        channels_last=["grad_output", "input"],
        workspace=_windows_in_backward,
        op="mylib::conv",
    ),
)

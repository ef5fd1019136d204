"""What the families share: C++ headers, Triton functions, and pieces of references and rules."""

from mylib.kernels.kit import primitives
from mylib.registry.steps import native  # it answers <mylib/steps.h>

__all__ = ["native", "primitives"]

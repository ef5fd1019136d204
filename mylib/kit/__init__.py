"""What the built-in ops are made of, for your own. `mylib.kit.triton` has the Triton side."""

from mylib.kernels.kit.steps import apply as apply_steps
from mylib.kernels.product.steps import linear as product
from mylib.registry.matcher import Cut
from mylib.registry.steps.declaration import add_primitives
from mylib.registry.steps.primitives import Primitive

__all__ = ["Cut", "Primitive", "add_primitives", "apply_steps", "product"]

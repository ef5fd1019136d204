"""What the built-in ops are made of, for your own. `mylib.kit.triton` has the Triton side."""

from mylib.kernels.kit.steps import apply as apply_steps
from mylib.kernels.matmul.formats.declaration import add_format
from mylib.kernels.matmul.formats.record import Format
from mylib.kernels.matmul.steps import linear as product
from mylib.registry.definition.matcher import Cut
from mylib.registry.steps.declaration import add_primitives
from mylib.registry.steps.primitives import Primitive

__all__ = ["Cut", "Format", "Primitive", "add_format", "add_primitives", "apply_steps", "product"]

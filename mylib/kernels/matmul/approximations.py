"""What the option `mylib.activations="int8"` allows: the integer tile for weight-only products."""

import functools
import math

from mylib.kernels.matmul import formats, steps
from mylib.registry.declare.op import FusedOp
from mylib.registry.definition.op import Call
from mylib.registry.schema.signature import Arguments

# Memory bounds a few rows' product with int8. With the others, decoding to floats would.
_FEWEST_ROWS = {"int8": 9, "int4": 1} | {each.name: 1 for each in formats.gguf.FORMATS}


def _in_integers(
    op: FusedOp, arguments: Arguments, fakes: Arguments, is_direct: bool
) -> Call | None:
    if fakes["x"].is_cuda:  # its tensor cores multiply such groups no faster
        return None
    # A direct call stays what the user asked for. A model from a GGUF file is made of such calls.
    if is_direct and arguments["format"] not in formats.gguf.TYPES:
        return None
    if math.prod(fakes["x"].shape[:-1]) < _FEWEST_ROWS.get(arguments["format"], math.inf):
        return None
    return op, arguments | {"format": f"{arguments['format']}/groups"}


for _op in (steps.linear, steps.int8_linear, steps.gated_linear, steps.qkv_linear):
    _op.approximations["int8 activations"] = functools.partial(_in_integers, _op)

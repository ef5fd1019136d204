"""Inductor's op that fixes the order of a value's axes in memory."""

from __future__ import annotations

from typing import Any

import torch
from torch._inductor import inductor_prims, ir, lowering
from torch._inductor.virtualized import V

force_stride_order = inductor_prims.force_stride_order


def _lower(x: Any, strides: Any) -> Any:
    order = ir.get_stride_order(strides, V.graph.sizevars.shape_env)
    return ir.ExternKernel.require_stride_order(x, order)


if torch.__version__ < "2.14":  # the lowering in 2.11 cannot sort symbolic strides
    lowering.register_lowering(force_stride_order, type_promotion_kind=None)(_lower)

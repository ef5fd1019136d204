"""How long a step would take at the machine's limit."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx
from torch.utils.flop_counter import FlopCounterMode

from mylib.compile_backend import torch_private
from mylib.compile_backend.form.normalize import op_name
from mylib.compile_backend.match.sites import is_matmul
from mylib.compile_backend.select.agreement import plain_reference
from mylib.compile_backend.select.stopwatch import timed
from mylib.registry.declare import catalog

_STREAMED_BYTES = 256 << 20
_SAMPLES = 5


class Limits:
    """The rates of a large product and of a large sum, which are measured when first needed."""

    def __init__(self) -> None:
        members = [member for op in catalog.ops() for member in op.family()]
        self.ops = {k.overload: member for member in members for k in member.kernels}
        """By the targets of the calls that are ours."""
        self.ops |= {member.registration.overload: member for member in members}
        self._flops: dict[Any, int] = {}
        self._rate = functools.cache(_product_rate)
        self._bandwidth = functools.cache(_bandwidth)

    def seconds(self, nodes: Iterable[fx.Node], moved_bytes: int) -> float:
        results = [
            (x, y) for x in nodes for y in torch_private.tensors_within(x.meta.get("val"))[:1]
        ]
        multiplying = sum(
            flops / self._rate(y.device, y.dtype if y.is_floating_point() else torch.float32)
            for node, y in results
            if (flops := self._flops_of(node))
        )
        moving = moved_bytes / self._bandwidth(results[0][1].device) if results else 0
        return max(multiplying, moving)

    def _flops_of(self, node: fx.Node) -> int:
        if node.target not in self.ops and not is_matmul(node):
            return 0
        with contextlib.suppress(Exception), torch_private.fresh_fake_mode():  # then it is unknown
            given = node.args, node.kwargs
            args, kwargs = fx.map_arg(given, lambda x: torch_private.at_hint(x.meta["val"]))
            key = node.target, repr((args, kwargs))
            if key not in self._flops:
                self._flops[key] = self._count(node, args, kwargs)
            return self._flops[key]
        return 0

    def _count(self, node: fx.Node, args: Any, kwargs: Any) -> int:
        if op_name(node) == "sdpa":  # torch has no formula for the CPU's
            query, key, value = args[:3]
            return (
                2 * math.prod(query.shape[:-1]) * key.shape[-2] * (key.shape[-1] + value.shape[-1])
            )
        function: Any = self.ops.get(node.target)
        with FlopCounterMode(display=False) as counter:
            (node.target if function is None else plain_reference(function))(*args, **kwargs)  # type: ignore[operator]
        return counter.get_total_flops()


def _product_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Without instructions for a narrow type, our kernels multiply it as float32."""
    size = 1024 if device.type == "cpu" else 4096
    rates = []
    for own in {dtype, torch.float32}:
        small = device.type == "cpu" and own != torch.float32  # which may be very slow
        x = torch.ones(size >> small, size >> small, dtype=own, device=device)
        rates.append(2 * len(x) ** 3 / _fastest(functools.partial(torch.mm, x, x.T)))
    return max(rates)


def _bandwidth(device: torch.device) -> float:
    return _STREAMED_BYTES / _fastest(torch.ones(_STREAMED_BYTES // 4, device=device).float().sum)


def _fastest(call: Callable[[], Any]) -> float:
    return min(timed(call, wait_for_gpu=True)[0] for _ in range(_SAMPLES))

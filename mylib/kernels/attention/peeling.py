"""Moving work out of steps and into attention's own parameters, which have faster paths."""

import math
from typing import Any

import torch

from mylib.kernels.attention.band import band_of
from mylib.registry.definition.matcher import Cut, Term
from mylib.registry.steps.expression import LONGEST_AXIS, OPERANDS, Expression, Step, step
from mylib.registry.steps.primitives import CHEAP, COMPARISONS
from mylib.registry.steps.ranges import DISTANCE, Range, simplified
from mylib.registry.steps.syntax import parse, spell

_FEW_STEPS = 8
_X = step("x")


def peeled(cut: Cut, is_safe: bool) -> dict[str, Any] | None:
    """Arguments that compute the cut. `is_safe` if a row that sees no key gives zeros."""
    scores = _Scores(cut, is_safe)
    scores.peel_scale()
    scores.peel_causal()
    scores.peel_keep()
    scores.peel_bias()
    scores.peel_scale()
    read = [name for name in scores.operands if name in _inputs(scores.value)]
    if len(read) + ("keep" in scores.found) + ("bias" in scores.found) < len(scores.operands):
        return None  # an operand would lose its gradient of zeros
    renamed = Expression(scores.value).given(dict(zip(read, map(step, OPERANDS), strict=False)))
    return scores.found | {"steps": spell(renamed), "operands": [*map(scores.operands.get, read)]}


def is_as_fast_as_masks(steps: str) -> bool:
    """Tensors for `keep` and `bias` serve all heads, and show any blocks that can be skipped."""
    calls = parse(band_of(steps).inside).calls
    chooses = any(c.name in COMPARISONS and _inputs(c) & {"row", "col"} for c in calls)
    return not chooses and len(calls) <= _FEW_STEPS and all(c.name in CHEAP for c in calls)


class _Scores:
    """The op applies `causal` last, and before it `keep`, `bias`, the steps and `scale`."""

    def __init__(self, cut: Cut, is_safe: bool) -> None:
        (value,) = parse(cut.steps).outputs
        self.value = value.args[0] if value.name == "float32" else value
        self.operands: dict[str, Term] = dict(zip(OPERANDS, cut.operands, strict=False))
        self.found: dict[str, Any] = {"fill": None if is_safe else -math.inf}

    def peel_scale(self) -> None:
        while len(users := [c for c in Expression(self.value).calls if _X in c.args]) == 1:
            factor = users[0].args[-1]
            if users[0].name != "mul" or factor.name != "number":
                return
            self.found["scale"] = self.found.get("scale", 1.0) * factor.number
            self.value = _replaced(self.value, users[0], _X)

    def peel_causal(self) -> None:
        if _filling(self.value, DISTANCE, 1, LONGEST_AXIS) == -math.inf:
            self.found["causal"] = True
            self.value = _given(self.value, DISTANCE, -LONGEST_AXIS, 0)

    def peel_keep(self) -> None:
        """A mask for each query rules out more blocks than one for all of them."""
        masks = [name for name, x in self.operands.items() if x.dtype == torch.bool]
        for name in sorted(masks, key=lambda name: self.operands[name].shape[-2:-1] in ((), (1,))):
            for hidden in (False, True):
                if name in _inputs(self.value) and self._hides(name, hidden):
                    self.found["keep"] = ~self.operands[name] if hidden else self.operands[name]
                    self.value = _given(self.value, name, not hidden, not hidden)
                    return

    def _hides(self, mask: str, hidden: bool) -> bool:
        if self.found["fill"] is not None:
            fill = _filling(self.value, mask, hidden, hidden)
            self.found |= {} if fill is None else {"fill": fill}
            return fill is not None
        # Without a fill, `keep` adds minus infinity, and would let an operand's NaN through.
        if self.value.name != "add" or self.value.args[0] is not _X:
            return False
        side = self.value.args[1]
        read = _inputs(side) - {"row", "col"}
        is_mask = all(x in self.operands and self.operands[x].dtype == torch.bool for x in read)
        return is_mask and _filling(side, mask, hidden, hidden) == -math.inf

    def peel_bias(self) -> None:
        for rest, last in (self.value.args, self.value.args[::-1]) * (self.value.name == "add"):
            if last.name in self.operands and self.operands[last.name].dtype != torch.bool:
                self.found["bias"], self.value = self.operands[last.name], rest
                return


def _inputs(value: Step) -> frozenset[str]:
    return Expression(value).inputs


def _given(value: Step, name: str, low: float, high: float) -> Step:
    return simplified(Expression(value), {name: Range(low, high)}).outputs[0]


def _filling(value: Step, name: str, low: float, high: float) -> float | None:
    """The one number that the value is there, whatever else it reads."""
    found = _given(value, name, low, high)
    return found.number if found.name == "number" else None


def _replaced(value: Step, old: Step, new: Step) -> Step:
    made = {old: new}
    for each in Expression(value).calls:
        made.setdefault(each, step(each.name, *(made.get(arg, arg) for arg in each.args)))
    return made[value]

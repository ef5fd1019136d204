"""From the option `mylib.select` and the kernels' rules to what is done with a site."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from mylib.compile_backend import torch_private
from mylib.compile_backend.match.sites import Site
from mylib.compile_backend.select import baselines
from mylib.registry.definition.advice import Advice, Measure, Skip, Take
from mylib.registry.definition.kernel import Kernel
from mylib.registry.schema.signature import Arguments, map_tensors, tensors_in

LIKELY_SIZE = 512
"""That a dynamic size may well reach, if the first call's is small."""


class Pass(NamedTuple):
    """The kernel of a forward or a backward pass, and its fake arguments."""

    kernel: Kernel
    arguments: Arguments


@dataclass(frozen=True)
class Policy:
    name: str
    needs_evidence: bool
    """Whether a kernel that has neither a rule nor a timing stays out."""

    def advice(self, site: Site, passes: list[Pass], trains: bool) -> Advice:
        if self.name == "always" or site.direct:
            return Take()
        advice = self._by_rules(passes)
        untimed = advice.otherwise if isinstance(advice, Measure) else advice
        if self.name != "auto":
            return untimed
        # Library calls are a baseline that costs no compile, so a timing outranks any rule.
        is_cheap_to_time = not trains and passes[0].kernel.is_timed and baselines.matmuls(site)
        return Measure(untimed) if is_cheap_to_time else advice

    def _by_rules(self, passes: list[Pass]) -> Advice:
        answers = [_at_likely_sizes(each) for each in passes if each.kernel.profitable]
        if not answers:
            unproven = Skip("it has no rule, and was not timed")
            return Measure(unproven if self.needs_evidence else Take())
        skips = [answer for answer in answers if isinstance(answer, Skip)]
        measures = [answer for answer in answers if isinstance(answer, Measure)]
        return (skips or measures or answers)[0]


def _at_likely_sizes(call: Pass) -> Advice:
    """A dynamic graph may come to larger sizes, where the gain outweighs a small call's loss."""
    kernel, fakes = call
    advice = kernel.advice(map_tensors(torch_private.at_hint, fakes))
    if advice == Take():
        return advice
    larger = torch_private.at_larger_sizes(tensors_in(fakes), LIKELY_SIZE)
    answers = (kernel.advice(map_tensors(sized, fakes)) for sized in larger)
    return Take() if Take() in answers else advice

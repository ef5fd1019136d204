"""Sites whose result would differ from eager's in a way that later nodes can see."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import fx

from mylib.compile_backend.form import ties
from mylib.compile_backend.form.normalize import NormalForm, op_name
from mylib.compile_backend.match import views
from mylib.compile_backend.match.sites import Site, is_view
from mylib.registry.definition.matcher import holds

_SELECTIONS = frozenset({"relu", "neg", "abs", "where", "cat", "flip", "getitem"})


def why_inexact(site: Site, form: NormalForm) -> str | None:
    if site.direct:
        return None
    if any(_loses_gaps(y, site) for y in site.outputs):
        return "its result is a part of a larger tensor in eager, and those strides can be seen"

    def outside_steps(nodes: list[fx.Node]) -> list[fx.Node]:
        return [x for x in nodes if not (site.yields and x in form.computed_by_steps)]

    compared = _last_elementwise([y for y in site.outputs if y in form.before_ties], site)
    if not all(map(_only_selects, outside_steps(compared))):
        return "a comparison, a rounding or an index follows, and needs eager's own last bit"
    if form.emulates_casts:
        work = [x for x in _last_elementwise(site.outputs, site) if not is_view(x)]
        rounds_midway = any(map(_is_half, sorted(work)[:-1]))
        if rounds_midway and not all(map(_only_selects, outside_steps(work))):
            return "under emulate_precision_casts, each of its steps must round"
    return None


def _last_elementwise(outputs: Sequence[fx.Node], site: Site) -> list[fx.Node]:
    """Back to the site's products, or to its own roundings, which confirming covers.

    Nothing if a reduction takes part, as in a norm: that is held to the bound for sums.
    """
    nodes = list(outputs)
    for node in nodes:
        if ties.name_of(node.target) in ties.REDUCTIONS:
            return []
        if not (ties.is_sum(node) or ties.jumps(node)):
            nodes += [x for x in node.all_input_nodes if x in site.work and x not in nodes]
    return nodes


def _only_selects(node: fx.Node) -> bool:
    """Whether any implementation gives the same bits, or else need not."""
    if op_name(node) == "convert_element_type":
        return holds(node.meta["val"].dtype, node.all_input_nodes[0].meta["val"].dtype)
    return ties.is_sum(node) or is_view(node) or op_name(node) in _SELECTIONS


def _is_half(node: fx.Node) -> bool:
    return getattr(node.meta["val"], "dtype", None) in (torch.bfloat16, torch.float16)


def _loses_gaps(output: fx.Node, site: Site) -> bool:
    """Whether it views a part of what the site computes. A kernel's result is dense.

    For the caller, the rewriter can pad it. One that yields has a shorter site, with no copy.
    """
    has_gaps = any(x in site.work and views.is_part(x) for x in views.back_to_base(output))
    can_pad = views.is_simple_part(output) and not site.yields
    return has_gaps and views.shows_strides(output, to_caller=not can_pad)

"""The order in which sites get their turn at the nodes that they share."""

from __future__ import annotations

import collections
from collections.abc import Callable

from torch import fx

from mylib.compile_backend.form.normalize import op_name
from mylib.compile_backend.match.sites import PRODUCTS, Site
from mylib.registry import catalog
from mylib.registry.op import FusedOp


def in_order(found: list[Site], ops: list[FusedOp], is_legal: Callable[[Site], bool]) -> list[Site]:
    """More work first, then a user's op, then the later declaration, then fewer trailing views.

    A site that yields could otherwise grow over anything. It stands just ahead of the largest
    site that it holds, if one of those has its product, and leaves users' ops their nodes.
    """
    at: dict[fx.Node, list[Site]] = collections.defaultdict(list)
    for site in (site for site in found if not site.yields):
        for node in site.work:
            at[node].append(site)
    ranks = {}
    for site in found:
        rivals = {rival for node in site.work for rival in at[node]} if site.yields else set()
        if any(not _is_built_in(rival) and is_legal(rival) for rival in rivals):
            continue
        held = [rival for rival in rivals if rival.work <= site.work]
        if not any(_reach(rival) >= _reach(site) for rival in held):
            has_plain_product = any(map(_has_product, held))
            ranks[site] = max(x.size for x in held) if has_plain_product else site.size

    def precedence(site: Site) -> tuple[float, ...]:
        rank, later = ranks[site], ops.index(site.op)
        return (
            -rank,
            _is_built_in(site),
            -site.size,
            -site.extent * site.yields,
            -later,
            len(site.work),
        )

    return sorted(ranks, key=precedence)


def _is_built_in(site: Site) -> bool:
    return site.op.spec.namespace == catalog.BUILT_IN


def _has_product(site: Site) -> bool:
    return any(op_name(node) in PRODUCTS for node in site.work)


def _reach(site: Site) -> tuple[float, int]:
    return site.size, site.extent

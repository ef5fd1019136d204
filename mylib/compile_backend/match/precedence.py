"""The order in which sites get their turn at the nodes that they share."""

from __future__ import annotations

import collections
from collections.abc import Callable

from torch import fx

from mylib.compile_backend.match.sites import Site, is_matmul
from mylib.registry.declare import catalog
from mylib.registry.declare.op import FusedOp


def in_order(found: list[Site], ops: list[FusedOp], is_legal: Callable[[Site], bool]) -> list[Site]:
    """More work first, then a user's op, then the later declaration, then fewer trailing views.

    A site that gives way could otherwise grow over anything. It stands just ahead of the largest
    site that it holds, if one of those has its matmul, and behind any user's op that it overlaps.
    """
    at: dict[fx.Node, list[Site]] = collections.defaultdict(list)
    for site in (site for site in found if not site.gives_way):
        for node in site.work:
            at[node].append(site)
    ranks = {}
    for site in found:
        overlapping = (
            {other for node in site.work for other in at[node]} if site.gives_way else set()
        )
        users = [other.size for other in overlapping if not _is_built_in(other) and is_legal(other)]
        held = [other for other in overlapping if _is_built_in(other) and other.work <= site.work]
        if not any(_reach(other) >= _reach(site) for other in held):
            has_plain_matmul = any(map(_has_matmul, held))
            ranks[site] = min(
                [max(x.size for x in held) if has_plain_matmul else site.size, *users]
            )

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


def _has_matmul(site: Site) -> bool:
    return any(map(is_matmul, site.work))


def _reach(site: Site) -> tuple[float, int]:
    return site.size, site.extent

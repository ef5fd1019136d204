"""Graphs as SVG, from top to bottom, with each site as a coloured region."""

from __future__ import annotations

import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterator
from os import PathLike
from pathlib import Path

from mylib.compile_backend.report.decisions import Decision
from mylib.compile_backend.report.journal import Node, Snapshot
from mylib.tools.errors import BadInput
from mylib.tools.markup import Markup, element

_COLOURS = {"nearly matched": "#d9c2ff", "declined": "#ffd98a", "fused": "#9be9a8"}
_WIDTH, _HEIGHT = 170, 34  # of a node
_ACROSS, _DOWN = 200, 58  # from one node to the next
_MARGIN = 30
_FRAME = "#0969da"

Places = dict[str, tuple[float, float]]


def format_of(file: str | PathLike[str]) -> str:
    if (suffix := Path(file).suffix.lower()) not in (".svg", ".html"):
        raise BadInput(f"Cannot draw to {file}: its name must end in .svg or .html.")
    return suffix


def svg(snapshots: list[Snapshot]) -> Markup:
    parts, top, width = list(_legend()), 2.0 * _MARGIN, 3.0 * _ACROSS
    for number, snapshot in enumerate(snapshots, 1):
        places = _layout(snapshot.nodes, top + _DOWN)
        title = f"Graph {number}: {snapshot.stage}"
        parts.append(element("text", title, x=_MARGIN, y=top + 15, font_size=16, font_weight=600))
        parts += _graph(snapshot, places)
        top = max(y for _, y in places.values()) + _DOWN
        width = max(width, *(x + 2 * _ACROSS for x, _ in places.values()))
    return element(
        "svg",
        element("rect", width="100%", height="100%", fill="white"),
        *parts,
        xmlns="http://www.w3.org/2000/svg",
        width=width,
        height=top,
        font_family="sans-serif",
        font_size=11,
    )


def _layout(nodes: list[Node], top: float) -> Places:
    """The centres. A node stands just above its first user, and near its users' columns."""
    users: dict[str, list[str]] = defaultdict(list)
    heights: dict[str, int] = {}
    for node in reversed(nodes):
        heights[node.name] = max((heights[user] + 1 for user in users[node.name]), default=0)
        for name in node.inputs:
            users[name].append(node.name)
    columns: dict[str, float] = {}
    for _, row in itertools.groupby(
        sorted(nodes, key=lambda n: heights[n.name]), lambda n: heights[n.name]
    ):
        wanted = {n.name: statistics.fmean([columns[u] for u in users[n.name]] or [0]) for n in row}
        free = 0.0
        for name in sorted(wanted, key=wanted.__getitem__):
            columns[name] = max(round(wanted[name]) - 1, free)
            free = columns[name] + 1
    highest = max(heights.values())
    return {
        name: (2 * _MARGIN + _WIDTH / 2 + column * _ACROSS, top + (highest - heights[name]) * _DOWN)
        for name, column in columns.items()
    }


def _graph(snapshot: Snapshot, places: Places) -> Iterator[Markup]:
    edges = {
        n.name: {x: _curve(places[x], places[n.name]) for x in n.inputs} for n in snapshot.nodes
    }
    yield from _modules(snapshot.nodes, places)
    decisions = sorted(snapshot.decisions, key=lambda d: list(_COLOURS).index(d.status))
    for decision in decisions:
        yield _region(decision, places, edges)
    path = " ".join(curve for curves in edges.values() for curve in curves.values())
    yield element("path", d=path, fill="none", stroke="#6e7781")
    notes = defaultdict(list)
    for decision in reversed(decisions):
        for name in decision.nodes:
            notes[name].append(f"{decision.op} {decision.status}: {decision.reason}")
    for node in snapshot.nodes:
        yield _node(node, *places[node.name], notes[node.name])
    labels = {d.nodes[-1]: d.op for d in decisions if d.nodes[-1] in places}
    for name, op in labels.items():
        x, y = places[name]
        yield element("text", op, x=x + 6, y=y + _HEIGHT / 2 + 12, font_weight=600)


def _modules(nodes: list[Node], places: Places) -> Iterator[Markup]:
    """A frame round each module's nodes, with those of its submodules."""
    members = defaultdict(list)
    for node in nodes:
        for module in itertools.accumulate(filter(None, node.module.split(".")), "{}.{}".format):
            members[module].append(node)
    for module, own in members.items():
        if any(node.module == module for node in own):  # a mere container gets none
            depth = max(node.module.count(".") for node in own) - module.count(".")
            xs, ys = zip(*(places[node.name] for node in own), strict=True)
            across, down = _WIDTH / 2 + 10 + 4 * depth, _HEIGHT / 2 + min(9 + depth, 12)
            left, top = min(xs) - across, min(ys) - down
            size = {"width": max(xs) + across - left, "height": max(ys) + down - top}
            frame = element("rect", x=left, y=top, **size, rx=9, fill_opacity=0.05, stroke=_FRAME)
            end = {"x": left + size["width"] + 3, "y": top + 11 + 11 * depth}
            yield element(
                "g", frame, element("text", module, **end), fill=_FRAME, data_module=module
            )


def _region(decision: Decision, places: Places, edges: dict[str, dict[str, str]]) -> Markup:
    inside = [name for name in decision.nodes if name in places]
    links = [curve for name in inside for x, curve in edges[name].items() if x in inside]
    colour = _COLOURS[decision.status]
    return element(
        "g",
        element("path", d=" ".join(links), fill="none", stroke=colour, stroke_width=26),
        *(_box(*places[name], grow=8, fill=colour) for name in inside),
        data_op=decision.op,
        data_status=decision.status,
    )


def _node(node: Node, x: float, y: float, notes: list[str]) -> Markup:
    is_end = node.op in ("input", "output", "constant")
    return element(
        "g",
        element("title", "; ".join(filter(None, [node.name, node.value, node.where, *notes]))),
        _box(x, y, fill="#eff2f5" if is_end else "white", stroke="#6e7781"),
        element("text", _short(node.op), x=x, y=y - 2),
        element("text", _short(node.value), x=x, y=y + 11, fill="#59636e", font_size=10),
        text_anchor="middle",
    )


def _box(x: float, y: float, grow: int = 0, **style: str) -> Markup:
    width, height = _WIDTH + 2 * grow, _HEIGHT + 2 * grow
    corner = {"x": x - width / 2, "y": y - height / 2}
    return element("rect", **corner, width=width, height=height, rx=5 + grow, **style)


def _curve(start: tuple[float, float], end: tuple[float, float]) -> str:
    """An edge that skips rows swings out to the left, so that it is seen beside them."""
    (x1, y1), (x2, y2) = start, end
    y1, y2 = y1 + _HEIGHT / 2, y2 - _HEIGHT / 2
    if y2 - y1 < _DOWN:
        return f"M{x1},{y1} C{x1},{y2} {x2},{y1} {x2},{y2}"
    lane = min(x1, x2) - _ACROSS / 2 + (y2 - y1) / _DOWN % 5 * 3 - 6
    return f"M{x1},{y1} Q{lane},{y1} {lane},{y1 + 24} V{y2 - 24} Q{lane},{y2} {x2},{y2}"


def _legend() -> Iterator[Markup]:
    for index, (status, colour) in enumerate(reversed(_COLOURS.items())):
        x = _MARGIN + 110 * index
        yield element("rect", x=x, y=20, width=14, height=14, rx=3, fill=colour)
        yield element("text", status, x=x + 20, y=31)


def _short(text: str) -> str:
    return text if len(text) <= 28 else f"{text[:27]}…"

"""A hand-written matcher walks where it expects a tensor. It must not raise on anything else."""

import random
from dataclasses import replace

import pytest
import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode

from mylib.compile_backend import torch_private
from mylib.compile_backend.match.patterns import normal_form
from mylib.kernels.ssm import formulas
from mylib.registry.declare import catalog
from mylib.registry.definition.matcher import Found
from tests.compile_backend.match.test_state import by_heads, space
from tests.random_graphs.building import plain
from tests.random_graphs.oracle import load
from tests.random_graphs.spellings import OPS

aten = torch.ops.aten

DISTURBANCES = {
    "plus a number": lambda graph, x: graph.call_function(aten.add.Tensor, (x, 0.5)),
    "times a number": lambda graph, x: graph.call_function(aten.mul.Tensor, (x, 3.0)),
    "from a number": lambda graph, x: graph.call_function(aten.sub.Tensor, (1, x)),
    "as an input": lambda graph, x: graph.placeholder("given"),
}


def traced(function, args):
    with FakeTensorMode() as mode:
        fakes = [mode.from_tensor(x) if torch.is_tensor(x) else x for x in args]
        return torch_private.trace_to_aten(function, fakes).graph


def of_spelling(op, spelling):
    script = load(replace(plain(random.Random(0), op, spelling), dtype="float32").source())
    _, graph = script["call"](lambda *args: traced(script["forward"], args), **script["CALLS"][0])
    return graph


def disturbed(original, node, disturb):
    graph, copies = fx.Graph(), {}
    graph.output(graph.graph_copy(original, copies))
    old = copies[node]
    with graph.inserting_after(old):
        new = disturb(graph, old)
    new.meta["val"] = old.meta["val"]
    old.replace_all_uses_with(new, lambda user: user is not new)
    return graph


def claims(graph):
    by_op = normal_form(graph).terms.by_op
    for walk in (walk for op in catalog.ops() for walk in op.matchers):
        for anchor in list(by_op.get(walk.anchor, ())):
            answer = walk.matcher(anchor)
            yield from [answer] if isinstance(answer, Found | str) else answer or ()


def holds_floats(node):
    value = node.meta.get("val")
    return torch.is_tensor(value) and value.is_floating_point()


def require_no_error(graph):
    for node in filter(holds_floats, graph.nodes):
        for disturb in DISTURBANCES.values():
            list(claims(disturbed(graph, node, disturb)))


def finds_a_site(graph):
    return any(isinstance(claim, Found) for claim in claims(graph))


QUICK = "state_space", "gated_delta"
MATCHED = [op for op in OPS if catalog.find(op).implementation.matchers]


@pytest.mark.parametrize(
    "op", [pytest.param(op, marks=() if op in QUICK else pytest.mark.slow) for op in MATCHED]
)
def test_each_spelling(op):
    graphs = [of_spelling(op, spelling) for spelling in OPS[op].spellings]
    assert any(map(finds_a_site, graphs))
    for graph in graphs:
        require_no_error(graph)


@pytest.mark.parametrize(
    ("formula", "inputs"),
    [
        pytest.param(formulas.state_space, space(2, 11), marks=pytest.mark.slow),
        (formulas.gated_delta, by_heads(2, 11)),
    ],
    ids=QUICK,
)
def test_a_recurrence_in_chunks(formula, inputs):
    graph = traced(lambda *args: formula(*args, 8), inputs)
    assert finds_a_site(graph)
    require_no_error(graph)

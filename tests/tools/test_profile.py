"""`mylib.profile`, and the ops that it writes."""

import json
import runpy

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import mylib
from mylib.compile_backend import torch_private
from mylib.tools import scaffold
from mylib.tools.errors import BadInput
from tests.helpers import ALWAYS

NAME = "<b>\x1b[2J\nimport os"


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(32, 32)

    def forward(self, x):
        return self.mix(x).sort(1)[0].sin()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Layer(), Layer()])

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return outside(x)


@torch.compiler.disable
def outside(x):
    return x.cumprod(0)


@pytest.mark.core
def test_a_profile_says_where_the_time_goes():
    model = Model()
    model.compile(backend="mylib", options=ALWAYS)
    result = mylib.profile(model, randn(64, 32), seconds=0)
    rows = {(row.module, row.op, row.kind): row for row in result.rows}
    assert rows.keys() == {
        ("layers.*.mix", "mylib::linear", "mylib"),
        ("layers.*", "sort", "library"),
        ("layers.*", "sin", "inductor"),
        ("", "aten::cumprod", "eager"),
    }
    assert all(row.ms > 0 and row.calls == 1 + bool(row.module) for row in result.rows)
    assert rows["layers.*.mix", "mylib::linear", "mylib"].share_of_limit > 0
    assert sum(result.shares.values()) == pytest.approx(1)
    assert [(x.module, x.ops, x.sites) for x in result.regions] == [("layers.*", "sort, sin", 2)]
    assert [x.where.partition(":")[0] for x in result.graph_breaks] == ["test_profile.py"]
    assert "1 graph break" in str(result)
    assert json.loads(result.model_dump_json())["format"] == 1
    with pytest.raises(BadInput, match="no region 2"):
        result.scaffold("unused", 2)


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_generate_runs_as_under_compile_and_the_model_stays_as_it_was(is_compiled):
    from tests.integrations.models import llama, prompt

    model = llama(num_hidden_layers=1)
    if is_compiled:
        mylib.compile(model, options=ALWAYS)
    before, call = dict(vars(model)), prompt(1, 4) | {"max_new_tokens": 8}
    options = None if is_compiled else ALWAYS
    result = mylib.profile(model.generate, kwargs=call, options=options, seconds=0)
    assert not result.graph_breaks and result.unprofiled_ms > 0
    assert [row.calls for row in result.rows if row.op == "mylib::qkv_linear"] == [8]
    assert vars(model) == before and not mylib.status(model).graphs


def test_a_training_step_and_a_recompile():
    layer, seen = nn.Linear(32, 32), []

    def model(x):
        first = not seen
        seen[:] = [1]
        return layer(x) if first else layer(x[1:])

    result = mylib.profile(model, randn(64, 32), options=ALWAYS, seconds=0, train=True)
    assert sum(row.calls for row in result.rows if row.kind == "mylib") == 2
    assert result.recompiles == {"model": 1}
    assert layer.weight.grad is None


@pytest.mark.parametrize("tool", ["explain", "profile"])
def test_a_model_that_is_not_compiled_is_refused(tool):
    with pytest.raises(BadInput, match="compiled no graph"):
        getattr(mylib, tool)(lambda x: outside(x), randn(3))


def nodes_of(function, *args):
    with torch_private.fresh_fake_mode():
        fakes = [torch.empty(x.shape, dtype=x.dtype) for x in args]
        graph = torch_private.trace_to_aten(function, fakes).graph
    return [node for node in graph.nodes if node.op == "call_function"]


def everything(x, y, keep):
    h = torch.where(keep, x.float(), -torch.inf).flatten(1).amax(1, keepdim=True).clamp(min=-3)
    return (torch.cat([h, torch.var_mean(y, 1, keepdim=True)[0]], 1).sigmoid() * 2 - h).to(x.dtype)


def test_a_written_op_passes_its_check_and_is_found(tmp_path, verdict_folder):
    args = randn(7, 4, 6).bfloat16(), randn(7, 9), randn(7, 1, 6) > 0
    files = scaffold.write_op(tmp_path / "new", nodes_of(everything, *args), NAME)
    declared = runpy.run_path(str(files[0]))
    assert "os" not in declared
    op = declared[files[0].stem]
    result = mylib.check(op)
    assert result.ok, result
    mylib.explain(everything, args, options=ALWAYS).require({op.name: 1})


def test_nothing_is_overwritten(tmp_path):
    nodes = nodes_of(lambda x: F.softplus(x).cummin(0)[0], randn(9, 4))
    declaration, kernel = scaffold.write_op(tmp_path, nodes, "")
    declaration.unlink()
    kernel.write_text("mine")
    with pytest.raises(BadInput, match="exists"):
        scaffold.write_op(tmp_path, nodes, "")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]
    with pytest.raises(BadInput, match="No part of this region"):
        scaffold.write_op(tmp_path, nodes_of(lambda x: x + 1, torch.arange(3)), "")

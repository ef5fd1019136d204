"""explain and bench."""

import inspect
import logging
import runpy
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from torch import Tensor, nn, randn

import mylib
from mylib.registry.text import printable
from mylib.tools.errors import Mismatch
from tests.helpers import ALWAYS, kernels_that_run


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(24, 24)

    def forward(self, x):
        return self.linear(x).relu()


@pytest.mark.core
def test_equal_layers_make_one_row_at_the_users_line():
    with torch.no_grad():
        report = mylib.explain(
            nn.Sequential(*(Layer() for _ in range(30))), (randn(3, 24),), options=ALWAYS
        )
    assert report.counts() == {"mylib::linear": 30}
    _, row = str(report).splitlines()
    line = inspect.getsourcelines(Layer.forward)[1] + 1
    assert row.split()[:6] == [
        f"test_tools.py:{line}",
        "*.linear",
        "inference",
        "mylib::linear",
        "30",
        "fused:",
    ]


def test_explain_covers_backward_graphs_and_graph_breaks_every_time():
    first, second = Layer(), Layer()

    def model(x):
        h = first(x)
        torch._dynamo.graph_break()
        return second(h)

    for _ in range(2):
        report = mylib.explain(model, (randn(3, 24),), options=ALWAYS)
        stages = [d.stage for d in report.decisions if d.status == "fused"]
        assert (stages.count("forward"), stages.count("backward")) == (2, 3)
        assert "1 graph break(s)" in str(report)


COMPILES = {
    "wrapper": lambda model, **how: torch.compile(model, **how),
    "in place": lambda model, **how: model.compile(**how) or model,
    "forward": lambda x, **how: setattr(x, "forward", torch.compile(x.forward, **how)) or x,
    "submodule": lambda model, **how: model[0].compile(**how) or model,
}


@pytest.mark.parametrize("way", COMPILES)
def test_tools_see_through_a_compiled_model(way, monkeypatch):
    def race(name, calls, *_, **__):
        with kernels_that_run() as ran:
            calls["eager"]()
        return ran

    model, x = COMPILES[way](nn.Sequential(Layer()), backend="mylib", options=ALWAYS), randn(3, 24)
    before = [dict(vars(module)) for module in model.modules()]
    with torch.no_grad():
        (decision,) = mylib.explain(model, x).decisions
    assert (decision.module, decision.reason) == ("0.linear", "kernel cpp")
    monkeypatch.setattr("mylib.tools.bench.race", race)
    assert mylib.bench(model, x) == []
    assert [vars(module) for module in model.modules()] == before


def test_bench_of_a_training_step_compares_gradients():
    @mylib.fused_op("demo::wave")
    def wave(x: Tensor) -> Tensor:
        return x.sin().cos()

    wave.backward(lambda grads, *_: -grads[0]).kernel("cpu")(lambda grads, *_: -grads[0])
    x = randn(9, requires_grad=True)
    with pytest.raises(Mismatch):
        mylib.bench(lambda x: x.sin().cos(), x, options=ALWAYS, seconds=0, train=True)
    with pytest.raises(ValueError, match="no training step"):
        mylib.bench(torch.sin, x.detach(), seconds=0, train=True)


def test_near_misses_are_ranked_and_in_the_users_terms():
    def model(x):
        far = x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + 1e-6).double()
        near = x.flip(0).cumsum(1).flip(0)
        square = x.pow(2).mean(0, keepdim=True)
        return far, near, x * torch.rsqrt(square + 1e-6), x.flip(0).cumsum(1).flip((0, 1))

    report = mylib.explain(model, randn(8, 8))
    misses = report.near_misses()
    assert [d.differences for d in misses] == sorted(d.differences for d in misses)
    assert misses[0].differences < misses[-1].differences
    line = inspect.getsourcelines(model)[1] + 3
    reason = "takes the mean over axis 0; rms_norm takes the last axis"
    assert any((d.line, d.reason[: len(reason)]) == (line, reason) for d in misses)


def test_require():
    with torch.no_grad():
        report = mylib.explain(Layer(), randn(3, 24), options=ALWAYS)
    report.require({"linear": 1, "mylib::attention": 0, "attention_backward": 0})
    with pytest.raises(AssertionError, match=r"mylib::linear took 1 site\(s\), not 2"):
        report.require({"linear": 2})
    with pytest.raises(ValueError, match="Did you mean 'linear'"):
        report.require({"lineer": 0})


def test_drawing_marks_the_sites_and_keeps_text_as_text(tmp_path):
    @mylib.fused_op("demo::wave")
    def wave(x: Tensor) -> Tensor:
        return x.sin().cos()

    wave.kernel("cpu", supports=lambda x: "<script>\x1b&")(lambda x: x)
    model = nn.Sequential()
    model.add_module("<script>", Layer())
    with torch.no_grad():
        report = mylib.explain(lambda x: model(x).sin().cos(), randn(3, 24), options=ALWAYS)
    for name in ("graph.svg", "graph.html"):
        report.draw(tmp_path / name)
        assert "<script>" not in (tmp_path / name).read_text()
    root = ElementTree.parse(tmp_path / "graph.svg").getroot()
    regions = {(g.get("data-op"), g.get("data-status")) for g in root if g.get("data-op")}
    assert regions == {("mylib::linear", "fused"), ("demo::wave", "declined")}
    assert {g.get("data-module") for g in root} == {None, "<script>", "<script>.linear"}
    assert "declined: <script>\\x1b&" in "".join(root.itertext())
    with pytest.raises(ValueError, match=r"\.svg or \.html"):
        report.draw(tmp_path / "graph.png")


def test_decisions_reach_the_logger_and_the_structured_trace(caplog, monkeypatch):
    trace, records = torch._logging._internal.trace_log, []
    handler = logging.Handler()
    handler.emit = records.append
    monkeypatch.setattr(trace, "handlers", [handler])
    with caplog.at_level(logging.INFO, "mylib"), torch.no_grad():
        mylib.explain(Layer(), randn(3, 24), options=ALWAYS)
    assert "mylib::linear at 1 site(s) fused" in caplog.text
    ours = [r for r in records if r.metadata.get("artifact", {}).get("name") == "mylib_decisions"]
    assert '"status": "fused"' in ours[0].payload


def test_text_cannot_steer_the_terminal():
    assert printable("a\x1b[2J\nb") == "a\\x1b[2J b"


def test_bench_refuses_wrong_outputs():
    @mylib.fused_op("demo::wave")
    def wave(x: Tensor) -> Tensor:
        return x.sin().cos()

    wave.kernel("cpu")(lambda x: x.sin())
    with pytest.raises(Mismatch):
        mylib.bench(lambda x: x.sin().cos(), (randn(9),), options=ALWAYS, seconds=0)


@pytest.mark.parametrize("example", ["bias_gelu.py", "returns.py"])
def test_example(example, capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / example), run_name="__main__")
    assert "fused: kernel" in capsys.readouterr().out

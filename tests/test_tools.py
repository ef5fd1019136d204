"""explain, bench and the command line."""

import inspect
import json
import runpy
import sys
from pathlib import Path

import pytest
import torch
from helpers import ALWAYS
from torch import Tensor, nn, randn

import mylib
from mylib.registry.text import printable
from mylib.tools import cli
from mylib.tools.errors import Mismatch

TARGET = """
import torch
def make():
    print("noise")
    return torch.nn.Linear(8, 8), (torch.randn(4, 8),)
def wrong():
    return 3
"""


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(24, 24)

    def forward(self, x):
        return self.linear(x).relu()


def test_equal_layers_make_one_row_at_the_users_line():
    with torch.no_grad():
        report = mylib.explain(
            nn.Sequential(*(Layer() for _ in range(30))), (randn(3, 24),), options=ALWAYS
        )
    assert report.counts() == {"mylib::linear": 30}
    _, row = str(report).splitlines()
    line = inspect.getsourcelines(Layer.forward)[1] + 1
    assert row.split()[:5] == [
        f"test_tools.py:{line}",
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


def test_text_cannot_steer_the_terminal():
    assert printable("a\x1b[2J\nb") == "a\\x1b[2J b"


def test_bench_refuses_wrong_outputs():
    @mylib.fused_op("demo::wave")
    def wave(x: Tensor) -> Tensor:
        return x.sin().cos()

    wave.kernel("cpu")(lambda x: x.sin())
    with pytest.raises(Mismatch):
        mylib.bench(lambda x: x.sin().cos(), (randn(9),), options=ALWAYS, seconds=0)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    (tmp_path / "model.py").write_text(TARGET)
    monkeypatch.chdir(tmp_path)

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["mylib", *words])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, capsys.readouterr().out

    return run


def test_bench_command(command):
    code, out = command("bench", "model.py:make", "--seconds", "0", "--json")
    data = json.loads(out)
    assert (code, list(data["timings"])) == (0, ["eager", "inductor", "mylib"])
    assert (
        data["speedup"]
        == data["timings"]["inductor"]["median_ms"] / data["timings"]["mylib"]["median_ms"]
    )
    assert "vs Inductor" in command("bench", "model.py:make", "--seconds", "0")[1]
    assert callable(mylib.bench)


def test_explain_command(command):
    code, out = command("explain", "model.py:make", "--json")
    assert (code, json.loads(out)["decisions"][0]["op"]) == (0, "mylib::linear")


@pytest.mark.parametrize(
    ("target", "words"),
    [
        ("missing.py:make", "no file missing.py"),
        ("model.py", "model.py:function"),
        ("model.py:absent", "no function `absent`"),
        ("model.py:wrong", "must return (model, args)"),
        ("./no/such/folder", "Cannot load"),
    ],
)
def test_bad_target_is_one_line(command, target, words):
    message, _ = command("bench", target)
    assert words in message
    assert "\n" not in message


@pytest.mark.parametrize("example", ["bias_gelu.py", "returns.py", "advantages.py"])
def test_example(example, capsys):
    runpy.run_path(str(Path(__file__).parents[1] / "examples" / example), run_name="__main__")
    assert "fused: kernel" in capsys.readouterr().out

"""Building side by side, and carrying compiled graphs to another machine."""

import threading

import pytest
import torch.nn.functional as F
from torch import randn

from mylib import BuildError
from mylib.compile_backend.select import builds
from mylib.registry import catalog
from mylib.registry.cpp.attempts import Attempts
from mylib.registry.cpp.library import CppFunction
from tests.helpers import fused, python
from tests.test_recipes import blocks


def test_a_graphs_kernels_build_at_once(monkeypatch, capsys):
    meeting, files = threading.Barrier(3, timeout=60), []

    def build(body):
        files.append(body.path.name)
        meeting.wait()
        return True

    def model(x, w):
        h = F.linear(x, w)
        return F.scaled_dot_product_attention(h, h, h)

    monkeypatch.setattr(CppFunction, "try_to_build", build)
    monkeypatch.setattr(builds, "_LOOKUP_SECONDS", 0)
    monkeypatch.setattr(builds, "_prepare_inductor", meeting.wait)
    fused(model, randn(1, 2, 9, 16), randn(16, 16))
    assert sorted(files) == ["attention.cpp", "linear.cpp"]
    assert "is built (2 of 2" in capsys.readouterr().err


def test_a_failed_build_is_not_repeated(monkeypatch):
    def fail():
        raise BuildError("planted")

    body = catalog.find("rope").kernels[0].body
    for name, value in {"_loaded": None, "_attempts": Attempts(), "build": fail}.items():
        monkeypatch.setattr(body, name, value)
    assert not body.try_to_build()
    monkeypatch.setattr(body, "build", pytest.fail)
    with pytest.raises(BuildError, match="planted"):
        body.register("unused")


SETUP = """
import pathlib, torch
from mylib.compile_backend.select import timing, verdicts
from tests.helpers import kernels_that_run

verdicts._folder = lambda: pathlib.Path({machine!r}, "verdicts")
torch.manual_seed(0)
model, example = torch.nn.Sequential(torch.nn.Linear(64, 64)), torch.randn(8, 64)
"""
FIRST = """
timing.race = lambda *_: [1, 2]
with torch.no_grad():
    torch.compile(model, backend="mylib")(example)
pathlib.Path("artifacts").write_bytes(torch.compiler.save_cache_artifacts()[0])
"""
SECOND = """
counters = torch._dynamo.utils.counters
assert not counters["frames"]
torch.compiler.load_cache_artifacts(pathlib.Path("artifacts").read_bytes())
for _ in range(2):
    with torch.no_grad(), kernels_that_run() as ran:
        both = run(model, example), torch.compile(model, backend="mylib")(example)
torch.testing.assert_close([output, *both], [model(example)] * 3)
assert ran == ["mylib::linear"] * 2, ran
assert not verdicts.stored() and not counters["inductor"]["fxgraph_cache_miss"]
"""


def test_an_equal_machine_starts_without_compiling(tmp_path, pytestconfig):
    saving, loading = blocks("A server")
    for machine, code in (("first", FIRST + saving), ("second", loading + SECOND)):
        own = {"TORCHINDUCTOR_CACHE_DIR": tmp_path / machine, "PYTHONPATH": pytestconfig.rootpath}
        python(SETUP.format(machine=machine) + code, cwd=tmp_path, **own)

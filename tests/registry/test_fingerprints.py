"""An op's fingerprint, which keys compiled graphs and verdicts, follows what the op computes."""

import argparse
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import Tensor, randn
from torch._subclasses.fake_tensor import FakeTensorMode

import mylib
from mylib.registry import fingerprint
from mylib.registry.declare import traces
from tests.helpers import fused, python


class Settings:
    shared = 2.0

    def __init__(self):
        self.table, self.tensor, self.array = {}, torch.zeros(1), np.zeros(2000, np.float32)

    @property
    def computed(self):
        return self.table["k"]


settings, parsed = Settings(), argparse.Namespace()
FACTORS = {
    "namespace": lambda: parsed.k,
    "class attribute": lambda: type(settings).shared,
    "property": lambda: settings.computed,
    "environment": lambda: float(os.environ["FACTOR"]),
    "tensor": lambda: settings.tensor,
    "tensor's item": lambda: settings.tensor.item(),
    "array": lambda: torch.from_numpy(settings.array).sum(),
    "array's item": lambda: settings.array[1000],
}


@pytest.fixture
def set_factor(monkeypatch):
    def set_to(k):
        parsed.k = Settings.shared = settings.table["k"] = settings.array[1000] = float(k)
        settings.tensor.fill_(k)
        monkeypatch.setenv("FACTOR", str(k))

    set_to(2)
    return set_to


def assert_follows(op, set_factor):
    first = op.fingerprint()
    set_factor(3)
    assert op.fingerprint() != first
    set_factor(2)
    assert op.fingerprint() == first


def sine(x: Tensor) -> Tensor:
    return x.sin()


def hidden(x: Tensor) -> Tensor:
    """No walk over names finds this factor."""
    return x.sin() * float(os.environ["FACTOR"])


@pytest.mark.parametrize("holder", FACTORS)
def test_any_holder_counts(set_factor, holder):
    read = FACTORS[holder]

    @mylib.fused_op("demo::scaled")
    def op(x: Tensor) -> Tensor:
        return x.sin() * read()

    assert_follows(op, set_factor)


@pytest.mark.parametrize(
    "declare",
    [
        lambda op: op.pattern(hidden),
        lambda op: op.saves(hidden),
        lambda op: op.backward(lambda grads, inputs, *_: grads[0] * hidden(inputs.x)),
        lambda op: op.fake(lambda x: x.new_empty(int(os.environ["FACTOR"]))),
    ],
    ids=["pattern", "saves", "backward", "fake"],
)
def test_every_function_of_an_op_counts(set_factor, declare):
    op = mylib.fused_op("demo::sine")(sine)
    declare(op)
    assert_follows(op, set_factor)


def test_a_choice_that_no_example_makes_counts(set_factor):
    @mylib.fused_op("demo::scaled")
    def op(x: Tensor, bias: Tensor | None = None, scaled: bool = False) -> Tensor:
        return hidden(x) + bias if scaled and bias is not None else x.sin()

    assert_follows(op, set_factor)


def test_an_attribute_in_a_branch_that_no_trace_takes_counts(set_factor):
    @mylib.fused_op("demo::scaled")
    def op(x: Tensor) -> Tensor:
        return x.sin() * (parsed.k if x.dtype == torch.bfloat16 else 1)

    assert_follows(op, set_factor)


def test_a_users_pattern_for_a_built_in_op_counts(set_factor, monkeypatch):
    op = mylib.ops.reverse_cumsum
    monkeypatch.setattr(op, "spellings", [*op.spellings, lambda x, *_: hidden(x)])
    assert_follows(op, set_factor)


def test_sketches_follow_the_reference(set_factor):
    @mylib.fused_op("demo::wave")
    def op(x: Tensor) -> Tensor:
        return (x.sin() if os.environ["FACTOR"] == "2" else x.tan()).cos()

    op.kernel("cpu")(op.reference)
    assert fused(lambda x: x.sin().cos(), randn(9)).counts() == {"demo::wave": 1}
    set_factor(3)
    assert fused(lambda x: x.tan().cos(), randn(9)).counts() == {"demo::wave": 1}


def test_modes_change_nothing(set_factor):
    @mylib.fused_op("demo::product")
    def op(x: Tensor) -> Tensor:
        return torch.nn.functional.linear(x, x) * settings.tensor + torch.arange(4)

    plain = op.fingerprint()
    modes = FakeTensorMode(), torch.inference_mode(), torch.autocast("cpu"), torch.device("meta")
    for mode in modes:
        with mode:
            assert op.fingerprint() == plain


def test_a_compile_traces_each_users_op_once_and_no_built_in(monkeypatch):
    op = mylib.fused_op("demo::sine")(sine)
    op.kernel("cpu")(sine)
    traced, trace = [], traces._trace
    monkeypatch.setattr(traces, "_trace", lambda op, runs: traced.append(op) or trace(op, runs))
    assert fused(lambda x: x.sin() + 1, randn(9)).counts()
    assert traced == [op]


def test_a_reference_that_cannot_be_traced():
    @mylib.fused_op("demo::sorted", match=False)
    def op(x: Tensor) -> Tensor:
        return torch.from_numpy(np.sort(x.numpy()))

    op.fake(lambda x: x.new_empty(x.shape))
    op.kernel("cpu")(op.reference)
    assert op.fingerprint() == op.fingerprint()
    assert fused(lambda x: op(x) + 1, randn(9)).counts() == {"demo::sorted": 1}


def test_a_cached_graph_does_not_outlive_a_setting():
    code = """
        import argparse, os, torch, mylib
        from torch._dynamo.utils import counters
        settings = argparse.Namespace(k=int(os.environ["FACTOR"]))

        @mylib.fused_op("demo::scaled")
        def scaled(x: torch.Tensor) -> torch.Tensor:
            return x.sin() * vars(settings)["k"]

        scaled.kernel("cpu")(scaled.reference)
        options, x = {"mylib.select": "always", "mylib.strict": True}, torch.randn(9)
        got = torch.compile(lambda x: x.sin() * 2, backend="mylib", options=options)(x)
        torch.testing.assert_close(got, x.sin() * 2)
        print(counters["aot_autograd"]["autograd_cache_hit"])
    """
    python(code, FACTOR=2, PYTHONHASHSEED=1)
    assert python(code, FACTOR=2, PYTHONHASHSEED=2).stdout.split() == ["1"]
    python(code, FACTOR=3)


@pytest.mark.parametrize(
    "statement",
    [
        "import lazy.outer",
        "from lazy import outer",
        "from lazy.outer import run",
        "from . import outer",
        "importlib.import_module('lazy.outer')",
    ],
)
def test_modules_that_a_kernel_imports_in_its_body_count(tmp_path, monkeypatch, statement):
    monkeypatch.syspath_prepend(tmp_path)
    package = tmp_path / "lazy"
    package.mkdir()
    (package / "__init__.py").touch()
    (package / "outer.py").write_text("from .inner import run")
    space = {"__name__": "lazy.declaring", "__package__": "lazy"}
    exec(f"def kernel(x):\n    {statement}", space)

    def after(text):
        (package / "inner.py").write_text(text)
        op = mylib.fused_op("demo::sine")(sine)
        op.kernel("cpu")(space["kernel"])
        return op.fingerprint()

    assert after("run = 1") == after("run = 1") != after("run = 22")
    assert "lazy" not in sys.modules


def test_every_file_behind_a_built_in_kernel_counts(tmp_path, monkeypatch):
    """The Triton kernel of `linear` imports that of another family."""
    copy = shutil.copytree(Path(mylib.__file__).parent, tmp_path / "mylib")
    monkeypatch.setattr(fingerprint, "__file__", str(copy / "registry" / "fingerprint.py"))
    monkeypatch.setattr(fingerprint, "own_source", fingerprint.own_source.__wrapped__)
    before = mylib.ops.linear.fingerprint()
    (copy / "kernels" / "pointwise" / "triton_pointwise.py").write_text("edited")
    assert mylib.ops.linear.fingerprint() != before

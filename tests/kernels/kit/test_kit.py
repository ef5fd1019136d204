"""A primitive and an op that are added from outside the package."""

import runpy
from pathlib import Path

import pytest
import torch
from torch import randn

import mylib
from mylib import kit
from mylib.compile_backend.recorder import Recorder
from mylib.registry.steps import primitives
from tests.helpers import ALWAYS, assert_accurate, fused, kernels_that_run, widened


def cosh(**changes):
    entry = {"meaning": torch.cosh, "cpp": "a.cosh()", "triton": "(exp(a) + exp(-a)) / 2"}
    return kit.Primitive(**{"name": "cosh", **entry} | changes)


def log_cosh(x, weight):
    return (x @ weight.T).cosh().log()


def args():
    return randn(9, 16), randn(24, 16) / 4


@pytest.mark.slow
def test_the_example_runs_its_op_and_its_primitive():
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples/snake_linear.py"))
    given = *args(), torch.rand(24) + 0.5, randn(5, 24) / 5
    report = fused(example["model"], *given)
    assert report.counts() == {"demo::snake_linear": 1, "mylib::linear": 1}
    assert "log" in report.decisions[-1].nodes


def test_a_primitive_is_found_and_runs_in_the_tile(target):
    assert "log" not in fused(log_cosh, *args()).decisions[0].nodes
    kit.add_primitives(cosh())
    assert "log" in fused(log_cosh, *args()).decisions[0].nodes


def test_a_primitive_that_is_declared_again_takes_effect(target):
    x, weight = args()
    for meaning, code in ((torch.neg, "a * -1.0"), (torch.square, "a * a")):
        kit.add_primitives(kit.Primitive("own", meaning, code.replace("-1.0", "Vec(-1)"), code))
        with kernels_that_run() as ran:
            got = kit.product(x, [weight], "own(x)")
        assert ran
        assert_accurate(got, meaning(x @ weight.T), meaning(x.double() @ weight.double().T))


@pytest.mark.parametrize(
    ("cpp", "warning"),
    [("a.sinh()", "gave a wrong result"), ("a.coth()", "the primitive cosh:.*error.*coth")],
)
def test_a_primitive_with_bad_code_is_left_to_inductor(cpp, warning):
    kit.add_primitives(cosh(cpp=cpp))
    given = args()
    compiled = torch.compile(log_cosh, backend=Recorder(), options=ALWAYS)
    with pytest.warns(mylib.FallbackWarning, match=warning):
        got = compiled(*given)
    assert_accurate(got, log_cosh(*given), log_cosh(*widened(given)))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"name": "relu"}, "is built in"),
        ({"name": "row"}, "names a value"),
        ({"name": "f(); int g"}, "not a name"),
        ({"arity": 4}, "one, two or three"),
        ({"arity": 2}, "fails on samples"),
        ({"meaning": lambda a: a.cumsum(0)}, "not elementwise"),
        ({"gradients": "g"}, "one formula for each"),
        ({"gradients": ["g * sinh(a)"]}, "`sinh` is not a declared primitive"),
        ({"gradients": ["g * out"]}, "is not the gradient"),
    ],
)
def test_a_bad_primitive_raises_and_changes_nothing(changes, cause):
    kit.add_primitives(good := cosh())
    with pytest.raises(mylib.DeclarationError, match=cause):
        kit.add_primitives(cosh(**changes))
    assert primitives.of_users() == [good]


@pytest.mark.triton
def test_the_manuals_triton_kernel(triton_target, tmp_path):
    page = (Path(__file__).parents[3] / "docs/kit.md").read_text()
    code = page.rpartition("```python")[2].partition("```")[0]
    imports = "import torch, triton, triton.language as tl\nfrom mylib.kit.triton import *"
    (tmp_path / "mine.py").write_text(imports + code)
    apply = runpy.run_path(str(tmp_path / "mine.py"))["apply"]
    steps, x, operands = "tanh(x * a0) + a1 * (col > row)", randn(5, 9), [randn(9), randn(5, 1)]
    expected = (kit.apply_steps(steps, *given) for given in ((x, operands), widened((x, operands))))
    assert_accurate(apply(x, steps, operands), *expected)

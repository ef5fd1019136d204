"""A weight format that is added from outside the package."""

import runpy
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import randn

import mylib
from mylib import kit
from mylib.compile_backend.rewrite.rewriter import Rewriter
from tests.helpers import assert_accurate, fused, kernels_that_run, trained, widened

EXAMPLE = Path(__file__).parents[3] / "examples/ternary.py"
SOURCE = EXAMPLE.with_suffix(".cpp")


@pytest.fixture
def ternary():
    """The example's `decode` and `random_weight`, with its format declared."""
    names = runpy.run_path(str(EXAMPLE))
    return names["decode"], names["random_weight"]


def layer_of(decode):
    return lambda x, *weight: F.linear(x, decode(weight, x.dtype)).relu()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("rows", "depth"), [(1, 1000), (50, 1000), (70, 8)])
def test_a_direct_call(ternary, rows, depth, dtype):
    decode, random_weight = ternary
    x, weight = randn(rows, depth).to(dtype), random_weight(70, depth)
    with kernels_that_run() as ran:
        got = kit.product(x, weight, "relu(x)", format="ternary")
    assert ran
    layer = layer_of(decode)
    assert_accurate(got, layer(x, *weight), layer(*widened((x, *weight))))


@pytest.fixture
def formats(monkeypatch):
    """The format of each matmul that the backend inserts."""
    seen, replace = [], Rewriter.replace
    monkeypatch.setattr(
        Rewriter, "replace", lambda *xs: seen.append(xs[1].recipes.get("format")) or replace(*xs)
    )
    return seen


def test_it_is_found_by_its_decoding(ternary, formats):
    decode, random_weight = ternary

    def mlp(x, *tensors):
        gate, up, down = (decode(tensors[i : i + 2], x.dtype) for i in (0, 2, 4))
        return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)

    weights = *random_weight(48, 64), *random_weight(48, 64), *random_weight(64, 48)
    report = fused(mlp, randn(2, 9, 64), *weights)
    assert report.counts() == {"mylib::gated_linear": 1, "mylib::linear": 1}
    assert formats == ["ternary"] * 2


def test_the_backward_pass_reads_it_transposed(ternary, formats):
    decode, random_weight = ternary
    trained(layer_of(decode), randn(9, 64), *random_weight(48, 64), frozen=[2])
    assert sorted(formats) == ["ternary", "ternary.T"]


LOOKALIKES = {
    "another order": lambda p, s: (codes(p, (6, 4, 2, 0)) - 1) * s[:, None],
    "another offset": lambda p, s: (codes(p) - 2) * s[:, None],
    "a scale by column": lambda p, s: (codes(p) - 1) * s,
    "a rounding": lambda p, s: ((codes(p) - 1) * s[:, None]).half().to(s.dtype),
}


def codes(packed, shifts=(0, 2, 4, 6)):
    return torch.stack([packed >> shift & 3 for shift in shifts], -1).flatten(1).float()


@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_lookalike_is_a_float_weight(ternary, formats, name):
    def decode(weight, dtype):
        return LOOKALIKES[name](*weight).to(dtype)

    fused(layer_of(decode), randn(9, 64), *ternary[1](64, 64))
    assert formats and "ternary" not in formats


@pytest.mark.parametrize(
    "change",
    [
        lambda packed, scale: [packed[:, :8], scale],
        lambda packed, scale: [packed, scale[:5]],
        lambda packed, scale: [packed],
    ],
)
def test_no_kernel_reads_tensors_that_do_not_fit(ternary, change):
    with kernels_that_run() as ran, pytest.raises((RuntimeError, ValueError)):
        kit.product(randn(9, 64), change(*ternary[1]()), format="ternary")
    assert not ran


def test_a_scale_that_only_broadcasts_gets_the_reference(ternary):
    decode, random_weight = ternary
    x, (packed, scale) = randn(9, 64), random_weight()
    with kernels_that_run() as ran:
        got = kit.product(x, [packed, scale[:1]], format="ternary")
    assert not ran
    torch.testing.assert_close(got, F.linear(x, decode([packed, scale[:1]], x.dtype)))


def test_code_that_decodes_otherwise_is_declined(ternary):
    decode, random_weight = ternary

    def negated(weight, dtype):
        return -decode(weight, dtype)

    kit.add_format(kit.Format("ternary", negated, example=random_weight, cpp=SOURCE))
    with pytest.warns(mylib.FallbackWarning, match="wrong result"):
        fused(layer_of(negated), randn(9, 64), *random_weight())


def test_an_edit_changes_the_cache_key_and_never_runs_stale_code(ternary, tmp_path):
    decode, random_weight = ternary
    source = Path(shutil.copy(SOURCE, tmp_path))
    kit.product(randn(9, 64), random_weight(), format="ternary")
    kit.add_format(kit.Format("ternary", decode, example=random_weight, cpp=source))
    before = kit.product.fingerprint()
    source.write_text(source.read_text().replace("- 1)", "- 2)"))
    assert kit.product.fingerprint() != before
    with pytest.raises(mylib.DeclarationError, match="Restart"):
        kit.add_format(kit.Format("ternary", decode, example=random_weight, cpp=source))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"name": "int8"}, "built in"),
        ({"name": "a/b"}, "small letters"),
        ({"cpp": "missing.cpp"}, "no file"),
        ({"example": None}, "needs an `example`"),
        ({"decode": lambda weight, dtype: weight[5]}, "fails on the example"),
        ({"decode": lambda weight, dtype: weight[0].float()}, "dtype that it gets"),
        ({"decode": lambda weight, dtype: weight[0].to(dtype).T}, "the matrix's rows"),
    ],
)
def test_a_bad_declaration_says_why(ternary, changes, words):
    given = {"name": "other", "decode": ternary[0], "example": ternary[1]} | changes
    with pytest.raises(mylib.DeclarationError, match=words):
        kit.add_format(kit.Format(**given))


@pytest.mark.triton
def test_without_triton_a_gpu_declines_it(ternary, triton_target, formats):
    fused(layer_of(ternary[0]), randn(9, 64), *ternary[1]())
    assert formats and "ternary" not in formats


@pytest.mark.triton
def test_its_triton_is_a_module(triton_target, formats, tmp_path, monkeypatch):
    def decode(weight, dtype):
        return weight[0].to(dtype) * 0.25

    floats = "from mylib.kernels.matmul.formats.triton_floats import describe, values"
    scales = "@triton.jit\ndef scales(weight, rows, starts, inside, width, KIND):\n    return 0.25"
    text = f"import triton\nimport triton.language as tl\n{floats}\n{scales}\n"
    (tmp_path / "quarters.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    weight = randn(32, 64)
    kit.add_format(kit.Format("quarters", decode, example=lambda: [weight], triton="quarters"))
    fused(layer_of(decode), randn(9, 64), weight)
    assert formats == ["quarters"]

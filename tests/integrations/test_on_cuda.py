"""`mylib.compile` with the Triton kernels. The interpreter runs them without CUDA graphs."""

import pytest
import torch

import mylib
from tests.helpers import ALWAYS, kernels_that_run
from tests.integrations.models import llama, prompt

gguf_files = pytest.importorskip("benchmarks.gguf_files")

pytestmark = [pytest.mark.triton, *[pytest.mark.slow] * (not torch.cuda.is_available())]


def assert_replies_alike(model, plain):
    inputs = prompt(2, 5, 2)
    expected = plain.generate(**inputs, max_new_tokens=3)
    mylib.compile(model, options=ALWAYS)
    with kernels_that_run() as ran:
        got = model.generate(**inputs, max_new_tokens=3)
    assert {"mylib::attention", "mylib::gated_linear"} <= set(ran)
    assert not mylib.status(model).eager
    assert torch.equal(got, expected)


def test_equal_layers(triton_target):
    model = llama(num_hidden_layers=4, initializer_range=0.2)
    assert_replies_alike(model, model)
    assert any(graph.parts > 1 for graph in mylib.status(model).graphs)


@pytest.mark.parametrize("kind", ["Q4_0", "Q8_0"])
def test_a_gguf_file(kind, tmp_path, request):
    file = tmp_path / "model.gguf"
    gguf_files.write(llama(initializer_range=0.2), file, gguf_files.as_type(kind))
    model, plain = mylib.load_gguf(file), mylib.load_gguf(file, expand=True)
    device = "cuda" if request.getfixturevalue("triton_target") == "gpu" else "cpu"
    assert_replies_alike(model.to(device), plain.to(device))

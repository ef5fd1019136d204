"""What is particular to CUDA. Tests that need a GPU skip without one."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import randn
from torch._subclasses.fake_tensor import FakeTensorMode

import mylib
from mylib.compile_backend import torch_private
from mylib.compile_backend.fuse import fuse
from mylib.compile_backend.rewrite.rewriter import Rewriter
from mylib.compile_backend.select import agreement, baselines
from mylib.compile_backend.select.selector import Selector
from mylib.kernels.kit import cuda
from mylib.registry.declare import catalog
from mylib.tools.models.demo import Block
from tests.helpers import (
    ALWAYS,
    assert_accurate,
    fused,
    kernels_that_run,
    python,
    widened,
    with_gradients,
)
from tests.kernels.checks import check
from tests.kernels.matrix import Spread, each_op, floats_in, make, trainable_in
from tests.kernels.test_large import NAMES, check_the_last_rows

needs_gpu = [
    pytest.mark.triton,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU"),
    pytest.mark.usefixtures("triton_target"),
]


def on_gpu(test):
    for mark in needs_gpu:
        test = mark(test)
    return test


def model(x, w, q):
    h = F.silu(F.linear(x, w)) * F.linear(x, w + 1)
    attended = (5 * torch.tanh(q @ q.mT / 5)).softmax(-1) @ q
    return F.rms_norm(h, h.shape[-1:], None, 1e-6), attended, x.flip(0).cumsum(0).flip(0)


def rewritten(function, fakes, policy):
    def fail(doing, problem):
        raise problem

    graph = torch_private.trace_to_aten(function, fakes).graph
    choose = Selector(policy, policy, fail)
    with mock.patch.object(agreement, "is_correct"):  # a fake GPU cannot run the comparison
        decisions = fuse(Rewriter(graph), "inference", catalog.ops(), choose, fail)
    return {str(node.target) for node in graph.nodes if "mylib" in str(node.target)}, decisions


def rewritten_for_cuda(policy):
    with FakeTensorMode():
        shapes = (64, 64), (96, 64), (2, 4, 32, 16)
        fakes = [torch.empty(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes]
        return rewritten(model, fakes, policy)


def test_a_graph_of_fake_cuda_tensors_gets_the_triton_kernels():
    targets = {f"mylib.{op}__triton.default" for op in ("rms_norm", "attention", "reverse_cumsum")}
    assert rewritten_for_cuda("always")[0] == {*targets, "mylib.gated_linear__triton.steps"}
    assert not rewritten_for_cuda("rules")[0]


def test_without_triton_or_on_an_old_gpu_sites_are_declined(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(cuda, "find_spec", lambda name: None)
        targets, decisions = rewritten_for_cuda("always")
        assert not targets
        assert "triton is not installed" in {d.reason for d in decisions}
        check("glu", make("glu"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    assert "capability 7.5" in cuda._why_no_triton(torch.device("cuda"))


@pytest.mark.triton
def test_importing_starts_neither_cuda_nor_triton():
    code = "import mylib, sys, torch; print(torch.cuda.is_initialized(), 'triton' in sys.modules)"
    assert python(code).stdout.split() == ["False", "False"]


def test_check_names_a_users_kernel_that_does_not_compile_or_fit(tmp_path):
    pytest.importorskip("triton")
    (tmp_path / "mine.py").write_text("""
import mylib, torch, triton, triton.language as tl

@triton.autotune([triton.Config({"N": n}, num_warps=8) for n in (32, 256, 33)], key=[])
@triton.jit
def square(x, out, N: tl.constexpr):
    at = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
    tile = tl.load(x + at)
    tl.store(out + at, tl.dot(tile, tile))

@mylib.fused_op("demo::square")
def op(x: torch.Tensor) -> torch.Tensor:
    return x @ x

@op.kernel("cuda", dtypes=[torch.float16])
def _(x):
    assert x.is_cuda
    out = torch.empty_like(x)
    square[(1,)](x, out)
    return out
""")
    words = ["check", "demo::square", "--import", "mine.py", "--arch", "sm_86", "--json"]
    code = f"import sys, mylib_entry.cli as cli; sys.argv[1:] = {words}; cli.main()"
    result = python(code, cwd=tmp_path, check=False, TRITON_INTERPRET=0)
    assert result.returncode == 1, result.stderr
    broken, fits, too_large = sorted(
        json.loads(result.stdout)["builds"], key=lambda b: b["shared_bytes"]
    )
    assert (fits["problem"], fits["function"]) == (None, "square")
    assert fits["registers"] > 0
    assert "shared memory" in too_large["problem"]
    assert "power of 2" in broken["problem"]


def test_compiling_for_one_dtype():
    pytest.importorskip("triton")
    words = ["check", "glu", "--arch", "sm_90", "--dtype", "float16", "--json"]
    code = f"import sys, mylib_entry.cli as cli; sys.argv[1:] = {words}; cli.main()"
    builds = json.loads(python(code, TRITON_INTERPRET=0).stdout)["builds"]
    assert {build["dtype"] for build in builds} == {"float16"}


def run_the_gpu_command(file, *words):
    command = [sys.executable, "-m", "benchmarks.gpu", "--tiny", "--json", file, *words]
    return subprocess.Popen(
        command,
        cwd=Path(__file__).parents[2],
        stdout=subprocess.PIPE,
        # A shell's background job ignores Ctrl-C, and so would its children.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


@pytest.mark.slow
def test_the_gpu_command_runs_in_the_interpreter_and_resumes(tmp_path):
    pytest.importorskip("triton")
    file = tmp_path / "gpu.json"
    with run_the_gpu_command(file, "--minutes", "0.02") as command:
        assert b"goes on with: quick-tests, llama-step" in command.communicate()[0]
    with run_the_gpu_command(file) as command:
        while not file.exists() and command.poll() is None:
            time.sleep(0.1)
        command.send_signal(signal.SIGINT)
        command.communicate()
    earlier = json.loads(file.read_text())["rows"]
    with run_the_gpu_command(file) as command:
        command.communicate()
    data = json.loads(file.read_text())
    assert (command.returncode, data["device"]) == (0, "interpreter")
    assert 0 < len(earlier) < len(data["rows"])
    assert earlier.items() <= data["rows"].items()
    assert next(iter(data["rows"])) == "quick-tests" and data["rows"]["tests"]["passed"]
    assert "mylib.compile" in data["rows"]["generate"]["timings"]
    assert data["rows"]["gguf-q4_k-1"]["timings"]["blocks"]["error"] < 1e-4
    assert data["rows"]["gemma2-step"]["timings"]["mylib"]["error"] < 1e-4


@on_gpu
@each_op
def test_graph_capture_on_another_stream(name):
    """Capture fails on any wait for the device, and replay shows that the stream was followed."""
    op, arguments = Spread(name), make(name)
    keys = trainable_in(arguments)

    def step():
        leaves = {key: arguments[key].detach().requires_grad_() for key in keys}
        out = torch.utils._pytree.tree_leaves(op(**arguments | leaves))[0]
        found = torch.autograd.grad(out, [*leaves.values()], out.detach(), materialize_grads=True)
        return out.detach(), *found

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with kernels_that_run() as ran, torch.cuda.graph(graph, stream=stream):
        got = step()
    assert op.name in ran
    arguments[keys[0]].mul_(0.5)
    graph.replay()
    torch.testing.assert_close(got, step(), rtol=0, atol=0)


@on_gpu
def test_reduce_overhead():
    block, counters = Block(64, 2), torch._dynamo.utils.counters
    skips = counters["inductor"]["cudagraph_skips"]
    compiled = torch.compile(
        block, backend="mylib", options=ALWAYS | {"mylib.mode": "reduce-overhead"}
    )
    for turn in range(4):
        x = randn(2, 40, 64)
        with kernels_that_run() as ran:
            got = with_gradients(compiled, [x])
        # From the third call on, graphs are replayed and no op is called.
        assert ("mylib::attention_backward" in ran) == (turn < 2)
        torch.testing.assert_close(got, with_gradients(block, [x]), rtol=1e-4, atol=1e-4)
        del got
    assert counters["inductor"]["cudagraph_skips"] == skips


@on_gpu
@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_each_of_pytorchs_attention_kernels_is_found(backend):
    q, k, v = (randn(2, 4, 37, 64).half() for _ in range(3))
    keep = None if backend == "FLASH_ATTENTION" else randn(2, 1, 37, 37) > -1
    exact = F.scaled_dot_product_attention(*widened((q, k, v, keep)), is_causal=keep is None)
    with torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, backend)):

        def function(q, k, v):
            return F.scaled_dot_product_attention(q, k, v, keep, is_causal=keep is None)

        with kernels_that_run() as ran:
            got = torch.compile(function, backend="mylib", options=ALWAYS)(q, k, v)
        assert_accurate(got, function(q, k, v), exact)
    assert "mylib::attention" in ran


@on_gpu
@each_op
def test_no_compile_for_each_length(name, monkeypatch):
    import triton

    compiles, compile = [], triton.JITFunction._do_compile
    monkeypatch.setattr(
        triton.JITFunction, "_do_compile", lambda *a: compiles.append(a[0]) or compile(*a)
    )
    for length in range(33, 48):
        if length == 34:
            compiles.clear()
        catalog.find(name)(**make(name, (length,), 64, torch.bfloat16))
    assert not compiles


def test_twenty_lengths_of_a_training_step_compile_a_few_kernels():
    """Each launch asks for its binary, and gets none."""
    pytest.importorskip("triton")
    code = """
        import collections, torch, triton
        from mylib.compile_backend.recorder import Recorder
        from mylib.tools.models.demo import Block
        from mylib.tools.check.gpu_builds import _compiling_for

        asked = collections.defaultdict(set)
        triton.JITFunction._do_compile = lambda self, key, *_: asked[self.__name__].add(key)
        block, head = Block(64, 2).bfloat16(), torch.nn.Linear(64, 99).bfloat16()

        @torch.compile(backend=Recorder(), options={"mylib.select": "always"}, dynamic=True)
        def loss(x, labels):
            return torch.nn.functional.cross_entropy(head(block(x))[0], labels)

        with _compiling_for(90):
            for length in range(40, 60):
                loss(torch.ones(1, length, 64).bfloat16(), torch.ones(length).long()).backward()
                if length == 40:
                    first = {name: len(keys) for name, keys in asked.items()}
        print(*(f"{name} {first[name]} {len(keys)}" for name, keys in asked.items()), sep="\\n")
    """
    lines = python(code, TRITON_INTERPRET=0, MYLIB_INTERPRET=1).stdout.splitlines()
    counts = {name: (int(first), int(total)) for name, first, total in map(str.split, lines)}
    assert {"_products", "_attend", "_of_keys", "_tokens"} <= counts.keys()
    # Triton compiles once more for sizes that are multiples of 16.
    assert all(total <= 2 * first for first, total in counts.values()), counts


@on_gpu
def test_tf32_follows_torchs_setting(monkeypatch):
    x, w = randn(256, 256), randn(256, 256)
    errors = []
    for allowed in (False, True):
        monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", allowed)
        errors.append((mylib.ops.linear(x, w) - x.double() @ w.double().T).abs().max())
    assert errors[0] < 1e-4 < errors[1] < 0.2


@on_gpu
@pytest.mark.parametrize("name", ["linear", "attention", "rms_norm", "linear_cross_entropy"])
def test_mixed_devices_raise_as_in_eager(name):
    arguments = make(name)
    key = floats_in(arguments)[1]
    with pytest.raises(RuntimeError, match="device"):
        catalog.find(name)(**arguments | {key: arguments[key].cpu()})


@on_gpu
def test_a_label_out_of_range_stops_the_device_as_in_eager():
    code = """
        import mylib, torch
        logits, target = torch.randn(2, 9).cuda(), torch.tensor([1, 9]).cuda()
        mylib.ops.cross_entropy(logits, target).item()
    """
    result = python(code, check=False)
    assert result.returncode != 0
    assert "target of cross_entropy is out of bounds" in result.stderr + result.stdout


@on_gpu
@pytest.mark.parametrize("name", NAMES)
def test_more_than_two_to_the_31_elements(name):
    if torch.cuda.get_device_properties(0).total_memory < 70e9:
        pytest.skip("it takes much memory")
    check_the_last_rows(name)
    torch.cuda.empty_cache()


@on_gpu
def test_auto_times_on_the_device(verdict_folder):
    x, w = randn(512, 256).half(), randn(512, 256).half()
    report = mylib.explain(lambda x, w: F.gelu(F.linear(x, w)), (x, w))
    assert "ms, Inductor" in str(report)
    verdict = json.loads(next(verdict_folder.glob("*.json")).read_text())
    assert torch.cuda.get_device_name() in verdict["machine"]


def int4_layers(x, gate, up, down, gate_pairs, up_pairs, down_pairs):
    def product(x, words, pairs):
        return torch._weight_int4pack_mm(x, words, x.shape[1] // len(pairs), pairs)

    hidden = F.silu(product(x, gate, gate_pairs)) * product(x, up, up_pairs)
    return x + product(hidden, down, down_pairs)


def int4_arguments(width, hidden, group):
    sizes = (hidden, width), (hidden, width), (width, hidden)
    words = [torch.randint(-(2**31), 2**31, (n // 8, k // 128, 32, 4)).int() for n, k in sizes]
    pairs = [randn(k // group, n, 2).bfloat16() / (4 * k**0.5) for n, k in sizes]
    return randn(8, width).bfloat16(), *words, *pairs


@pytest.mark.parametrize("sizes", [(256, 128, 32), (4096, 14336, 128), (4096, 4096, 32)])
def test_atens_int4_product_is_found_and_confirmed(sizes):
    with FakeTensorMode():
        fakes = [torch.empty_like(x, device="cuda") for x in int4_arguments(*sizes)]
        targets, decisions = rewritten(int4_layers, fakes, "always")
    assert targets == {"mylib.gated_linear__triton.steps", "mylib.linear__triton.steps"}
    assert {d.status for d in decisions} == {"fused"}


@on_gpu
def test_atens_int4_product_through_inductor(verdict_folder):
    args = int4_arguments(2048, 4096, 128)
    options = {"mylib.strict": True, "mylib.mode": "reduce-overhead"}
    with kernels_that_run() as ran, torch.no_grad():
        got = torch.compile(int4_layers, backend="mylib", options=ALWAYS)(*args)
    assert set(ran) == {"mylib::gated_linear", "mylib::linear"}
    torch.testing.assert_close(got, int4_layers(*args), rtol=0.02, atol=0.05)
    assert "ms, Inductor" in str(mylib.explain(int4_layers, args, options=options))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_sites_own_nodes_run_alone(dynamic, monkeypatch):
    def attend(q, k, keep):
        k = k[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)
        return torch.where(keep, q @ k.mT / 4, -torch.inf).softmax(-1) @ k

    found, choose = [], Selector.__call__
    monkeypatch.setattr(
        Selector, "__call__", lambda *a: found.append(baselines.nodes_of(a[1])) or choose(*a)
    )
    args = randn(3, 4, 5, 16), randn(3, 2, 7, 16), torch.ones(5, 7, dtype=torch.bool).tril()
    assert fused(attend, *args, dynamic=dynamic).counts() == {"mylib::attention": 1}
    function, leaves = found[0]
    by_shape = {x.shape: x for x in args}
    given = [by_shape[torch_private.at_hint(leaf.meta["val"]).shape] for leaf in leaves]
    compiled = torch_private.compile_with_inductor(function, given) if dynamic else function
    torch.testing.assert_close(compiled(*given)[0].view(3, 4, 5, 16), attend(*args))

"""Rules, measurements and verdicts. The clock is replaced wherever an assertion rests on it."""

import concurrent.futures
import json
import shutil

import pytest
import torch
from torch import Tensor, randn
from torch.utils.flop_counter import FlopCounterMode

import mylib
from mylib.compile_backend import memory
from mylib.compile_backend.recorder import Recorder
from mylib.compile_backend.select import timing, verdicts
from mylib.kernels.matmul import formats
from mylib.registry.host import machine
from tests.helpers import assert_accurate, fused, noise_like, widened

AUTO = {"mylib.strict": True}
RULES = AUTO | {"mylib.select": "rules"}

pytestmark = pytest.mark.usefixtures("verdict_folder")


def layers(x, w):
    return ((x @ w.T).sin() @ w.T).sin()


def args():
    return randn(20, 256), randn(256, 256) / 16


@pytest.fixture
def clock(monkeypatch):
    """Set `clock.seconds` to what the kernel and Inductor take."""

    def race(contenders, arguments):
        race.count += 1
        for call in contenders:
            call()
        return race.seconds

    race.count, race.seconds = 0, [1e-3, 2e-3]
    monkeypatch.setattr(timing, "race", race)
    return race


def test_measured_once_per_shape_and_remembered(clock):
    for _ in range(2):
        report = fused(layers, *args(), options=AUTO)
        assert report.counts() == {"mylib::linear": 2}
        assert "took 1 ms, the library calls 2 ms" in str(report)
    assert clock.count == 1
    fused(layers, randn(21, 256), args()[1], options=AUTO)
    assert clock.count == 2


def padded(x, w, bias):
    return torch.conv2d(torch.nn.functional.pad(x, (0, 2, 2, 1)), w, stride=2)


def biased(x, w, bias):
    """The library's backward takes the bias's size in a list."""
    return torch.conv2d(x, w, bias, padding=1)


@pytest.mark.parametrize(("layer", "dynamic"), [(padded, False), (biased, True)])
def test_a_weights_gradient_is_timed(clock, layer, dynamic):
    def gradient(function, x, w, bias):
        y = function(x.requires_grad_(), w.requires_grad_(), bias.requires_grad_())
        return torch.autograd.grad(y, w, noise_like([y]))

    inputs = randn(3, 4, 19, 10), randn(13, 4, 3, 3), randn(13)
    compiled = torch.compile(layer, backend=Recorder(), options=AUTO, dynamic=dynamic)
    runs = (compiled, *inputs), (layer, *inputs), (layer, *widened(inputs))
    assert_accurate(*(gradient(*run) for run in runs))
    assert clock.count > 0


def test_a_reference_that_may_round_its_products_does_not_make_the_kernel_wrong(clock, monkeypatch):
    linear = torch.nn.functional.linear

    def rounding(x, weight, bias=None):
        """As oneDNN then does, on processors that have bfloat16."""
        if x.dtype == torch.float32 and type(x) is Tensor:
            x = x.bfloat16().float()
        return linear(x, weight, bias)

    monkeypatch.setattr(torch.nn.functional, "linear", rounding)
    with torch.no_grad():
        assert "wrong result" in str(mylib.explain(layers, args(), options=AUTO))
        torch.set_float32_matmul_precision("medium")
        try:
            assert mylib.explain(layers, args(), options=AUTO).counts() == {"mylib::linear": 2}
        finally:
            torch.set_float32_matmul_precision("highest")


def test_a_tie_goes_to_inductor(clock):
    clock.seconds = [0.99e-3, 1e-3]
    report = fused(layers, *args(), options=AUTO)
    assert not report.counts()
    assert "declined: kernel cpp took 0.99 ms, the library calls 1 ms" in str(report)


def test_inductor_is_charged_for_a_quantisers_passes(monkeypatch):
    ao = pytest.importorskip("torchao.quantization")
    layer, seen = torch.nn.Linear(256, 384).eval(), []
    ao.quantize_(layer, ao.Int8DynamicActivationInt8WeightConfig())

    def race(contenders, device):
        with torch.profiler.profile(record_shapes=True) as profile:
            contenders[1]()
        seen.extend((e.name, e.input_shapes[0]) for e in profile.events() if not e.cpu_parent)
        return [1e-3, 2e-3]

    monkeypatch.setattr(timing, "race", race)
    with torch.no_grad():
        assert mylib.explain(layer, (args()[0],), options=AUTO).counts()
    assert ("aten::_int_mm", [20, 256]) in seen
    assert ("aten::amax", [20, 256]) in seen
    assert ("aten::to", [20, 384]) in seen


def attend(q, k):
    return ((q @ k.mT).tanh().softmax(-1)) @ k


@pytest.mark.parametrize(
    ("function", "shapes", "timed"),
    [
        (layers, [(16, 256, 384), (384, 384)], {"[1024, 384]", "[4, 256, 384]"}),
        (layers, [(1, 4096, 384), (384, 384)], {"[1024, 384]", "[1, 1024, 384]"}),
        (layers, [(1024, 1024), (1024, 1024)], {"[1024, 1024]"}),
        (layers, [(4096, 32), (32, 32)], {"[4096, 32]"}),
        (attend, [(16, 12, 128, 64)] * 2, {"[2, 12, 128, 64]"}),
    ],
)
def test_a_large_batch_is_timed_on_fewer_rows(function, shapes, timed, monkeypatch):
    def race(contenders, device):
        with FlopCounterMode(display=False) as counter:
            contenders[1]()
        x, other = contenders[0].args()[:2]
        features = len(other) if function is layers else 2 * other.shape[-2]
        features = len(other[0]) if isinstance(other, tuple) else features
        assert counter.get_total_flops() == 2 * x.numel() * features
        seen.add(str(list(x.shape)))
        return [1e-3, 2e-3]

    seen = set()
    monkeypatch.setattr(timing, "race", race)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    with torch.no_grad():
        assert mylib.explain(function, [randn(x) for x in shapes], options=AUTO).counts()
    assert seen and seen <= timed


def test_a_library_that_checks_no_sizes_is_never_timed_at_smaller_ones(clock, monkeypatch):
    bnb = pytest.importorskip("bitsandbytes")
    layer = bnb.nn.Linear4bit(512, 256, compute_dtype=torch.float32, quant_type="nf4").to("cpu")
    monkeypatch.setattr(memory, "most_bytes", lambda device: 1 << 20)
    with torch.no_grad():
        report = mylib.explain(layer, randn(3, 512), options=AUTO)
    assert (clock.count, report.counts()) == (0, {"mylib::linear": 1})
    assert "too large to time" in str(report)


def test_the_pass_is_linear_in_the_matmuls_that_share_an_input(monkeypatch):
    def readings(count):
        before = len(calls)
        weights = [randn(8, 8) for _ in range(count)]
        fused(lambda x, ws: [(x @ w.T).relu() for w in ws], randn(2, 8), weights, options=RULES)
        return len(calls) - before

    calls, stored = [], formats.table.stored
    for module in (formats, formats.table):
        monkeypatch.setattr(module, "stored", lambda x: calls.append(x) or stored(x))
    assert readings(40) < 5 * readings(10)


def test_rules_time_nothing(clock):
    assert "too small" in str(fused(layers, randn(2, 8), randn(8, 8), options=RULES))
    assert fused(lambda x: x.flip(0).cumsum(0).flip(0), randn(99, 99), options=AUTO).counts()
    assert clock.count == 0


@pytest.mark.parametrize("damage", [b"", b"{", b"\xff\xfe", b"[]", b'{"format": 2}'])
def test_damaged_verdict_is_rebuilt(clock, verdict_folder, damage):
    fused(layers, *args(), options=AUTO)
    (file,) = verdict_folder.glob("*.json")
    file.write_bytes(damage)
    assert fused(layers, *args(), options=AUTO).counts()
    assert clock.count == 2
    assert json.loads(file.read_text())["format"] == 1


def test_deleting_the_verdicts_starts_a_new_epoch(verdict_folder):
    first = verdicts.epoch()
    assert verdicts.epoch() == first
    shutil.rmtree(verdict_folder)
    assert verdicts.epoch() != first


def propose(seconds):
    verdict = verdicts.Verdict(
        key="key",
        op="demo::op",
        kernel="k",
        site="",
        machine=machine.identity(),
        correct=True,
        kernel_seconds=seconds,
        inductor_seconds=1,
    )
    return verdicts.recall_or_measure("key", lambda: verdict).kernel_seconds


def test_writers_at_once_agree(verdict_folder):
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(propose, range(32)))) == 1
    assert len(list(verdict_folder.iterdir())) == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.setenv("MYLIB_CXXFLAGS", "-O0"),
        lambda patch: patch.setenv("CXX", "true"),
        lambda patch: patch.setenv("ONEDNN_DEFAULT_FPMATH_MODE", "BF16"),
        lambda patch: torch.set_float32_matmul_precision("medium"),
    ],
    ids=["flags", "compiler", "math mode", "precision"],
)
def test_a_verdict_rests_on_the_compiler_and_on_onednn(change):
    assert propose(1) == 1
    with pytest.MonkeyPatch.context() as patch:
        change(patch)
        try:
            assert propose(2) == 2
        finally:
            torch.set_float32_matmul_precision("highest")
    assert propose(3) == 1


def test_arm_processors_are_told_apart(tmp_path, monkeypatch):
    def name(*parts):
        core = "processor\t: 0\nCPU implementer\t: 0x41\nCPU part\t: {}\n\n"
        (tmp_path / "cpuinfo").write_text("".join(map(core.format, parts)))
        return machine.processor()

    monkeypatch.setattr(machine, "_CPUINFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(machine, "_cpuinfo", machine._cpuinfo.__wrapped__)
    assert len({name("0xd0c"), name("0xd40"), name("0xd0c", "0xd40")}) == 3
    assert name("0xd0c") == name("0xd0c", "0xd0c")


def test_format_1_opens():
    stored = """{"format":1,"key":"k","op":"mylib::linear","kernel":"cpp","site":"","machine":["a"],
        "correct":true,"kernel_seconds":0.001,"inductor_seconds":0.002}"""
    assert verdicts.Verdict.model_validate_json(stored).wins


def test_users_kernel_is_timed_against_its_compiled_reference(verdict_folder):
    @mylib.fused_op("demo::wave")
    def wave(x: Tensor, gain: float) -> Tensor:
        return x.sin().cos() * gain

    wave.kernel("cpu", name="wrong")(lambda x, gain: x.cos() * gain)
    wave.kernel("cpu", name="right")(lambda x, gain: torch.cos(torch.sin(x)) * gain)
    report = fused(lambda x: 2 * x.sin().cos(), randn(50, 50), options=AUTO)
    stored = {
        v["kernel"]: v for v in (json.loads(f.read_text()) for f in verdict_folder.glob("*.json"))
    }
    assert not stored["wrong"]["correct"]
    assert stored["right"]["correct"]
    assert stored["right"]["inductor_seconds"] > 0
    assert "fused: kernel wrong" not in str(report)
    assert "kernel right took" in str(report)

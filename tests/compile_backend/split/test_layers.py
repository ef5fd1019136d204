"""Equal layers share code, and no others do."""

import contextlib
import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.utils.checkpoint import checkpoint

import mylib
from mylib.compile_backend.confirm import confirmer
from mylib.compile_backend.entry import Backend
from mylib.compile_backend.recorder import Recorder
from mylib.compile_backend.split import repeats
from tests.compile_backend.split.against_eager import assert_eagers, dynamic
from tests.helpers import ALWAYS, kernels_that_run

WIDTH, DEPTH = 32, 5
USUAL = 2  # the last layer gives the result, and so differs from the others


@pytest.fixture(autouse=True)
def small_layers_are_split(monkeypatch):
    monkeypatch.setattr(repeats, "LEAST_SAVED_CALLS", 4)
    monkeypatch.setattr(repeats, "_LEAST_CALLS", 2)


@pytest.fixture
def compiles(monkeypatch):
    """The graphs and parts that reach AOTAutograd."""
    seen, compile = [], Backend.compile
    monkeypatch.setattr(Backend, "compile", lambda *args: seen.append(args[2]) or compile(*args))
    return seen


def weights(count=DEPTH):
    return [randn(WIDTH, WIDTH) / 6 for _ in range(count)]


def block(x, weight):
    return x + F.gelu(F.linear(x, weight))


def stack(layer=block):
    def run(x, *lists):
        for own in zip(*lists, strict=True):
            x = layer(x, *own)
        return x

    return run


def trainable(tensors):
    return [x.requires_grad_() for x in tensors]


def test_layers_are_compiled_first_and_confirmed_once(compiles, monkeypatch):
    def model(x, ws):
        return stack()(x.cumsum(0).cumsum(1).sort().values, ws).sum(0)

    confirmed, confirm = [], confirmer._confirm
    monkeypatch.setattr(confirmer, "_confirm", lambda x: confirmed.append(x.key()) or confirm(x))
    monkeypatch.setattr(Recorder, "compiles_in_order", False)
    recorder = assert_eagers(model, (randn(7, WIDTH), weights()))
    assert ["cumsum" in part.code for part in compiles] == [False, True, False]
    assert recorder.report().counts() == {"mylib::linear": DEPTH}
    assert len(confirmed) == len(set(confirmed)) > 0


@pytest.mark.core
@pytest.mark.parametrize("trains", [False, True])
def test_through_inductor(trains, compiles):
    calls = [(*trainable([randn(rows, WIDTH)]), trainable(weights())) for rows in (7, 12)]
    with kernels_that_run() as ran:
        assert_eagers(stack(), *calls, backend="mylib", trains=trains, dynamic=True)
    assert len(compiles) <= 3 and ran.count("mylib::linear") >= 2 * DEPTH


@pytest.mark.parametrize(
    ("usual", "odd"), [(1.0, 2.0), (0.0, -0.0), (1, 1.5), (slice(None), slice(1))]
)
def test_one_constant_differs(usual, odd, compiles):
    def layer(x, weight, constant):
        y = block(x, weight)
        return (
            y + y[constant]
            if isinstance(constant, slice)
            else y * (y * constant).signbit() + y * constant
        )

    def run(x, ws):
        return stack(layer)(x, ws, [usual] * 3 + [odd] + [usual] * 3)

    assert len(assert_eagers(run, (randn(6, WIDTH), weights(7))).journals) > len(compiles) > 1


@pytest.mark.parametrize(
    "odd",
    [
        lambda w: w.T,
        lambda w: w.repeat(1, 2)[:, ::2],
        lambda w: w[:1].expand(WIDTH, WIDTH),
        lambda w: w.requires_grad_(),
    ],
)
def test_one_weight_differs(odd, compiles):
    ws = weights(7)
    ws[3] = odd(ws[3])
    recorder = assert_eagers(stack(), (*trainable([randn(6, WIDTH)]), ws), trains=True)
    assert len(recorder.journals) > len(compiles) > 1


def test_a_stride_differs_through_inductor(compiles):
    ws = weights()
    ws[2] = ws[2].T
    assert_eagers(stack(), (randn(6, WIDTH), ws), backend="mylib")
    assert len(compiles) == USUAL + 1


def test_one_layer_reads_one_tensor_twice(compiles):
    def run(x, first, second):
        second = [*second[:2], first[2], *second[3:]]
        return stack(lambda x, a, b: x + F.linear(x, a).tanh() * F.linear(x, b).sin())(
            x, first, second
        )

    recorder = assert_eagers(run, (randn(6, WIDTH), weights(), weights()))
    assert (len(recorder.journals), len(compiles)) == (DEPTH, USUAL + 1)


@pytest.mark.parametrize("alias", [False, True])
def test_caches_that_are_written(alias, compiles):
    def layer(x, weight, written, read):
        written.add_(F.linear(x, weight).tanh())
        return x + read.sin()

    written, read = ([randn(6, WIDTH) for _ in range(DEPTH)] for _ in range(2))
    if alias:
        read[2] = written[2].view(6, WIDTH)
    recorder = assert_eagers(stack(layer), (randn(6, WIDTH), weights(), written, read))
    assert (len(recorder.journals), len(compiles)) == ((1, 1) if alias else (DEPTH, USUAL))


@torch.no_grad()
def test_autograd_notices_a_layers_write():
    def layer(x, weight, cache):
        return x + cache.add_(F.linear(x, weight)).sin()

    args = randn(6, WIDTH), weights(), [randn(6, WIDTH) for _ in range(DEPTH)]
    assert_eagers(stack(layer), args, backend="mylib")
    with torch.enable_grad():
        loss = (randn(6, WIDTH, requires_grad=True) * args[2][2]).sum()
    torch.compile(stack(layer), backend="mylib", options=ALWAYS)(*args)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def with_cache(x, weight, cache):
    return x + F.linear(x, weight).tanh() * cache.sum(0) / cache.shape[0]


def caches(*lengths):
    return dynamic([randn(length, WIDTH) for length in lengths])


def test_each_layer_has_its_own_symbol(compiles):
    calls = [(randn(6, WIDTH), weights(), caches(*x)) for x in ((4,) * 5, (3, 9, 2, 7, 5))]
    assert len(assert_eagers(stack(with_cache), *calls).journals) == DEPTH
    assert len(compiles) == USUAL


def test_a_guard_on_one_layer_holds_for_the_others(compiles, monkeypatch):
    """The backend asks about a size, as Inductor may, and its code relies on the answer."""
    compile = Backend.compile

    def relying(self, compilation, module, inputs, *args):
        is_short = bool(next(x for x in inputs if isinstance(x, torch.SymInt)) < 8)
        position = next(i for i, x in enumerate(inputs) if isinstance(x, torch.SymInt))
        run = compile(self, compilation, module, inputs, *args)

        def checked(*values):
            assert (values[position] < 8) == is_short
            return run(*values)

        return checked

    monkeypatch.setattr(Backend, "compile", relying)
    lengths = (4, 5, 6, 7, 3), (3, 3, 7, 7, 2), (4, 5, 6, 9, 3)
    assert_eagers(stack(with_cache), *[(randn(6, WIDTH), weights(), caches(*x)) for x in lengths])
    assert len(compiles) == 2 * USUAL + 1


def test_sizes_that_the_first_layer_computed(compiles):
    def layer(x, weight):
        rows = x.shape[0]
        return (
            x
            + F.linear(x, weight).tanh() * rows**-0.5
            + x[: (rows + 1) // 2].mean(0) * int(rows / 3)
        )

    calls = [(*dynamic([randn(rows, WIDTH)]), weights()) for rows in (6, 11)]
    assert len(assert_eagers(stack(layer), *calls).journals) > len(compiles)


@pytest.mark.parametrize("use", [torch.mul, torch.clamp_max])
def test_each_layer_has_its_own_float(use, compiles):
    """The second use needs the value."""
    numbers = [0.5] * DEPTH, [0.5, 0.25, 0.75, 0.5, 0.125]
    calls = [(randn(6, WIDTH), weights(), own) for own in numbers]
    function = stack(lambda x, w, number: x + use(F.linear(x, w), number))
    recorder = assert_eagers(function, *calls, dynamic=True)
    assert len(recorder.journals) == DEPTH * (1 if use is torch.mul else 2)
    assert len(compiles) == USUAL or use is not torch.mul


@pytest.mark.parametrize(
    "region", [torch.no_grad, lambda: torch.autocast("cpu"), contextlib.nullcontext]
)
def test_layers_within_a_region(region, compiles):
    def run(x, frozen, ws):
        with region():
            x = stack()(x, frozen)
        return stack()(x, ws)

    args = *trainable([randn(6, WIDTH)]), weights(), trainable(weights())
    args[0].requires_grad_(region is not torch.no_grad)
    recorder = assert_eagers(run, args, trains=True, close=0.2 if "lambda" in str(region) else 1e-3)
    assert len(recorder.journals) > len(compiles)
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")


def test_checkpointed_layers(compiles):
    function = stack(lambda x, w: checkpoint(block, x, w, use_reentrant=False))
    args = *trainable([randn(6, WIDTH)]), trainable(weights())
    assert len(assert_eagers(function, args, trains=True).journals) > len(compiles)


@pytest.mark.parametrize("trains", [False, True])
def test_views_and_writes_across_layers(trains, compiles):
    def run(x, ws, later):
        table, states = x.detach().cos(), []
        shifted = table[:, :1].expand_as(x)
        x = (x.T * 2).contiguous().T
        for w in ws:
            x = (x + F.linear(x, w) * shifted).relu_()
            states.append(x.T)
        total = torch.zeros_like(x)
        for w in later:
            total += F.linear(x, w).tanh()
        return states, total, table, x

    args = randn(6, WIDTH), trainable(weights()), weights()
    assert len(assert_eagers(run, args, trains=trains).journals) > len(compiles)


@pytest.mark.parametrize("returned", [False, True])
def test_a_residual_that_is_added_in_place(returned, compiles):
    def run(x, ws):
        x = (x.T * 2).contiguous().T
        first_row = x[0]
        for w in ws:
            x += F.linear(x, w).tanh()
        return first_row if returned else first_row + x

    assert_eagers(run, (randn(6, WIDTH), weights()), backend="mylib")
    assert (len(compiles) == 1) == returned


def test_a_value_that_gets_no_gradient_from_later_layers():
    """Its derivative is infinite, so a gradient of zero would turn into NaN."""

    def early(x, ws):
        root = (x - x).sqrt()
        return stack(lambda x, w: block(x, w) + root.detach())(x, ws)

    assert_eagers(early, (*trainable([randn(6, WIDTH)]), trainable(weights())), trains=True)


def test_convolutions_pass_channels_last(compiles):
    function = stack(lambda x, w: (x + F.conv2d(x, w, padding=1).tanh()).relu())
    filters = [randn(8, 8, 3, 3) / 8 for _ in range(DEPTH)]
    recorder = assert_eagers(
        lambda x, ws: function(x * 2, ws).flatten(1).sum(1), (randn(2, 8, 6, 6), filters)
    )
    assert len(recorder.journals) > len(compiles)


def test_a_residual_stays_with_its_product(compiles):
    def run(x, ws):
        hidden = x
        for w in ws:
            x = x + hidden
            hidden = F.linear(F.layer_norm(x, (WIDTH,)), w)
        return x + hidden

    recorder = assert_eagers(run, (randn(6, WIDTH), weights()))
    products = [
        d for d in recorder.report().decisions if d.op == "mylib::linear" and d.status == "fused"
    ]
    assert len(products) == DEPTH and all(any("add" in n for n in d.nodes) for d in products)


def test_an_iteration_without_weights_stays_whole(compiles):
    def sinkhorn(x):
        for _ in range(12):
            x = x / x.sum(0, keepdim=True)
            x = x / x.sum(1, keepdim=True)
        return x

    assert len(assert_eagers(sinkhorn, (torch.rand(6, 6),)).journals) == 1


@pytest.mark.parametrize(
    "setting", [{"triton.cudagraphs": True}, {"joint_custom_post_pass": lambda graph: None}]
)
def test_settings_that_need_the_whole_graph(setting, caplog):
    with caplog.at_level(logging.INFO, "mylib"):
        recorder = assert_eagers(stack(), (randn(6, WIDTH), weights()), options=ALWAYS | setting)
    assert len(recorder.journals) == 1 and f"whole, since {next(iter(setting))}" in caplog.text


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + F.gelu(self.up(x))


def model():
    return nn.Sequential(*(Block() for _ in range(DEPTH)))


@torch.no_grad()
def test_reports_name_each_layer(compiles):
    names, x = [f"{index}.up" for index in range(DEPTH)], randn(6, WIDTH)
    report = mylib.explain(model(), x, options=ALWAYS)
    assert [d.module for d in report.decisions if d.status == "fused"] == names
    assert len(compiles) == USUAL
    place = f"linear@{report.decisions[0].where}"
    assert not mylib.explain(model(), x, options=ALWAYS | {"mylib.disable": [place]}).counts()


@torch.no_grad()
def test_verify_blames_one_layer():
    @mylib.fused_op("demo::wave", examples=lambda: [(randn(6, WIDTH),)])
    def wave(x: torch.Tensor) -> torch.Tensor:
        return (x * 2).sin() + x

    wave.kernel("cpu")(lambda x: (x * 2).sin() + x.clamp(max=50))

    class Waving(Block):
        def forward(self, x):
            y = self.up(x)
            return (y * 2).sin() + y

    layers = nn.Sequential(*(Waving() for _ in range(4)))
    layers[2].up.bias += 100
    result = mylib.verify(layers, randn(6, WIDTH), options=ALWAYS | {"mylib.only": ["demo::wave"]})
    assert [(fault.module, fault.site, fault.sites) for fault in result.faults] == [("2", 3, 4)]


def test_a_failure_in_one_part_leaves_the_whole_graph_to_inductor(monkeypatch):
    calls, compile = [], Backend.compile

    def failing(*args):
        if calls:
            raise RuntimeError("the second part")
        calls.append(args)
        return compile(*args)

    monkeypatch.setattr(Backend, "compile", failing)
    with pytest.warns(mylib.FallbackWarning, match="the second part"):
        assert_eagers(
            lambda *a: stack()(*a).sum(0), (randn(6, WIDTH), weights()), backend="mylib", options={}
        )

"""The shortcut through Dynamo's guards passes only where those would."""

import gc
import random
import weakref

import pytest
import torch
from torch import nn, randn
from torch._dynamo.eval_frame import _debug_get_cache_entry_list
from torch.nn.utils import parametrize

from mylib.runtime.guards import gate

pytestmark = pytest.mark.core


class Settings:
    gain = 1


class Block(nn.Module):
    power = 1

    def __init__(self, settings):
        super().__init__()
        self.linear, self.dropout, self.settings = nn.Linear(32, 32), nn.Dropout(0.0), settings
        self.scale, self.axes, self.terms = 0.5, [0, 1], {"shift": 1}
        self.register_buffer("offset", randn(32), persistent=False)

    def forward(self, x):
        y = self.dropout(self.linear(x)).permute(self.axes) * self.scale + self.offset
        return y**self.power * self.settings.gain + sum(self.terms.values())


class Model(nn.Module):
    def __init__(self, quantised=False):
        super().__init__()
        settings, self.kind = Settings(), type("OwnBlock", (Block,), {})
        self.blocks = nn.ModuleList(self.kind(settings) for _ in range(8))
        if quantised:
            ao = pytest.importorskip("torchao.quantization")
            ao.quantize_(self, ao.Int8DynamicActivationInt8WeightConfig())

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def call(model, x):
    return model(x)


class Watched:
    """A frame with a shortcut. No graph is compiled, since only the guards matter."""

    def __init__(self, model, monkeypatch):
        def backend(graph, inputs):
            gate.install()
            return graph.forward

        def make(*args):
            gates.append(make_gate(*args))
            return gates[-1]

        gates, make_gate, self.x = [], gate.Gate, randn(32, 32)
        monkeypatch.setattr(gate, "Gate", make)
        self.run = torch.compile(call, backend=backend)
        with torch._dynamo.config.patch(skip_nnmodule_hook_guards=False):
            for _ in range(5):
                self.run(model, self.x)
        [self.gate] = gates
        assert self.gate.hits >= 2

    def shortcut_passes(self, model):
        hits = self.gate.hits
        self.gate({"model": model, "x": self.x})
        return self.gate.hits > hits

    def guards_pass(self, model):
        return self.gate._root.check({"model": model, "x": self.x})


def swapped(owner, name, value):
    """Gives what undoes it."""
    old = getattr(owner, name)
    setattr(owner, name, value)
    return lambda: setattr(owner, name, old)


def added(owner, name, value):
    setattr(owner, name, value)
    return lambda: delattr(owner, name)


def stored(container, key, value):
    old = container.copy()
    container[key] = value
    return lambda: (
        container.clear(),
        (container.extend if type(old) is list else container.update)(old),
    )


def parametrized(layer):
    parametrize.register_parametrization(layer, "bias", nn.Identity())
    return lambda: parametrize.remove_parametrizations(layer, "bias")


def marked(tensor):
    torch._dynamo.mark_dynamic(tensor, 0)
    return vars(tensor).clear


CHANGES = {
    "a float": lambda b: swapped(b, "scale", 0.25),
    "a list's item": lambda b: stored(b.axes, 0, -2),
    "a dictionary's item": lambda b: stored(b.terms, "shift", 2),
    "a new key": lambda b: stored(b.terms, "more", 2),
    "the mode": lambda b: swapped(b.dropout, "training", False),
    "a hook": lambda b: b.linear.register_forward_hook(lambda *_: None).remove,
    "a forward": lambda b: added(b.linear, "forward", torch.neg),
    "a class": lambda b: swapped(b.dropout, "__class__", nn.Identity),
    "a class's attribute": lambda b: swapped(Block, "power", 2),
    "a shadowing attribute": lambda b: added(b, "power", 2),
    "a shared object's attribute": lambda b: added(b.settings, "gain", 2),
    "an object that was shared": lambda b: swapped(b, "settings", Settings()),
    "a submodule": lambda b: swapped(b, "dropout", nn.Tanh()),
    "no bias": lambda b: swapped(b.linear, "bias", None),
    "a parametrisation": lambda b: parametrized(b.linear),
    "another dtype": lambda b: swapped(b.linear.bias, "data", randn(32).double()),
    "another size": lambda b: swapped(b.linear.bias, "data", randn(1)),
    "another stride": lambda b: swapped(b.linear.bias, "data", randn(64)[::2]),
    "frozen": lambda b: swapped(b.linear.bias, "requires_grad", False),
    "a buffer's size": lambda b: swapped(b, "offset", randn(1)),
    "a marked axis": lambda b: marked(b.linear.bias),
}
QUANTISED = {
    "an inner dtype": lambda w: swapped(w, "scale", w.scale.double()),
    "an inner size": lambda w: swapped(w.scale, "data", w.scale[:1]),
    "a new inner tensor": lambda w: swapped(w, "act_pre_scale", randn(32)),
    "a list in the metadata": lambda w: stored(w.block_size, 0, 2),
    "the activations": lambda w: swapped(w, "act_quant_kwargs", None),
    "a field of those": lambda w: swapped(w.act_quant_kwargs, "granularity", None),
    "the class's names": lambda w: stored(type(w).tensor_data_names, 0, "scale"),
}


def assert_each_is_caught(watched, model, changes, target):
    for name, change in changes.items():
        watched.gate._waiting = 1
        for _ in range(2):
            watched.shortcut_passes(model)
        assert watched.shortcut_passes(model), name
        undo = change(target)
        try:
            assert not watched.shortcut_passes(model), name
        finally:
            undo()


def test_each_change_of_a_module_is_caught(monkeypatch):
    model = Model()
    assert_each_is_caught(Watched(model, monkeypatch), model, CHANGES, model.blocks[5])


@torch.no_grad()
def test_each_change_of_a_quantised_weight_is_caught_with_no_python(monkeypatch):
    model = Model(quantised=True)
    watched, weight = Watched(model, monkeypatch), model.blocks[2].linear.weight
    rest = torch._dynamo.guards.GuardManagerWrapper(watched.gate._shortcut.rest)
    assert "flatten" not in str(rest) and "check_metadata" not in str(rest)
    assert_each_is_caught(watched, model, QUANTISED, weight)


def test_random_changes_get_dynamos_answer(monkeypatch):
    model, rng, pending = Model(), random.Random(0), []
    watched, answers = Watched(model, monkeypatch), set()
    for _ in range(300):
        if pending and rng.random() < 0.7:
            pending.pop()()
        elif not pending and rng.random() < 0.3:
            pending.append(rng.choice(list(CHANGES.values()))(rng.choice(model.blocks)))
        watched.gate._waiting = 1
        with torch.inference_mode(rng.random() < 0.1):
            answers.add(answer := watched.gate({"model": model, "x": watched.x}))
            assert answer == watched.guards_pass(model)
    for undo in pending:
        undo()
    assert answers == {True, False}


def test_new_values_keep_the_shortcut_and_another_model_does_not_take_it(monkeypatch):
    model = Model()
    watched = Watched(model, monkeypatch)
    model.blocks[0].linear.weight.data = randn(32, 32)
    assert watched.shortcut_passes(model)
    other = Model()
    other.blocks = nn.ModuleList(model.kind(model.blocks[0].settings) for _ in range(8))
    assert watched.guards_pass(other) and not watched.shortcut_passes(other)
    other.blocks[3].scale = 2.0
    torch.testing.assert_close(watched.run(other, watched.x), other(watched.x))


def test_it_keeps_no_weight_alive(monkeypatch):
    model = Model()
    watched = Watched(model, monkeypatch)
    replaced, last = (weakref.ref(model.blocks[i].linear.weight) for i in (0, 1))
    model.blocks[0].linear.weight = nn.Parameter(randn(32, 32))
    gc.collect()
    assert replaced() is None and not watched.shortcut_passes(model)
    del model
    gc.collect()
    assert last() is None


def test_a_model_that_keeps_changing_gets_few_snapshots(monkeypatch):
    model, made = Model(), []
    watched, make = Watched(model, monkeypatch), gate.Shortcut
    monkeypatch.setattr(gate, "Shortcut", lambda *args: made.append(1) or make(*args))
    for count in range(300):
        model.blocks[0].unread = [count]
        watched.run(model, watched.x)
    assert len(made) == 2


def test_ctrl_c_during_the_check_is_raised_and_costs_no_compile(monkeypatch):
    def interrupted(shortcut):
        monkeypatch.setattr(gate.Shortcut, "holds", holds)
        raise KeyboardInterrupt

    model, holds = Model(), gate.Shortcut.holds
    watched = Watched(model, monkeypatch)
    monkeypatch.setattr(gate.Shortcut, "holds", interrupted)
    with torch._dynamo.config.patch(error_on_recompile=True):
        with pytest.raises(KeyboardInterrupt):
            watched.run(model, watched.x)
        torch.testing.assert_close(watched.run(model, watched.x), model(watched.x))


@pytest.mark.usefixtures("no_codegen")
@torch.no_grad()
def test_the_backend_installs_it_and_dynamos_reports_keep_the_real_guards():
    model, x = Model().eval(), randn(32, 32)
    run = torch.compile(call, backend="mylib")
    for _ in range(5):
        run(model, x)
    [entry] = _debug_get_cache_entry_list(call)
    gates = (x for x in gc.get_objects() if type(x) is gate.Gate)
    assert any(x.hits >= 2 for x in gates if x._root is entry.guard_manager.root)
    assert "record_pregraph_bytecode_enter" not in entry.code.co_names
    assert torch._dynamo.config.record_runtime_overhead
    assert "TENSOR_MATCH" in str(entry.guard_manager)
    model.blocks[4].axes = [1, 0]
    with (
        torch._dynamo.config.patch(error_on_recompile=True),
        pytest.raises(Exception, match="axes"),
    ):
        run(model, x)
    torch.testing.assert_close(run(model, x), model(x), rtol=1e-4, atol=1e-4)

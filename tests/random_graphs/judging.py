"""Compiling a program, with our backend and without, and saying what goes wrong only with it."""

import re
import warnings
from dataclasses import dataclass, field

import torch
from torch._dynamo.utils import counters
from torch._inductor.compile_fx import compile_fx_inner
from torch._subclasses.fake_tensor import FakeTensorMode

import mylib
from mylib.compile_backend import torch_private
from mylib.compile_backend.recorder import Recorder
from mylib.registry import errors
from tests.helpers import ALWAYS, kernels_that_run
from tests.random_graphs.oracle import Oracle, Refused, load, results_of
from tests.random_graphs.situations import FORCED, FORCED_WITH_CODE, MISHAPS, PATCHES, first_compile

ERROR = "error", None
WARNING = "warning", None


@dataclass
class Verdict:
    findings: dict[str, str] = field(default_factory=dict)
    """What went wrong, by kind."""
    inductors_own: dict[str, str] = field(default_factory=dict)
    """What goes wrong in the same result without our backend too."""
    fused: set[str] = field(default_factory=set)
    """The ops whose kernels ran."""
    situation: str = FORCED
    met_its_mishap: bool = False
    skipped: bool = False
    seconds: float = 0.0
    source: str = ""


class WithInductor(Recorder):
    def compile(self, *args):
        return super().compile(*args, lower=compile_fx_inner)


def inductor_without_code(module, inputs):
    """As `Recorder`, with no pass of ours. One that fails in every graph must not excuse itself."""
    with torch_private.uncached(), torch_private.eager_backward():
        return torch_private.compile_graph(module, inputs, torch_private.lower_to_python, {})


def judge(source, inductor=False):
    """With `inductor`, code is generated for a program with forced kernels too."""
    try:
        oracle = Oracle(source)
    except Refused:
        return Verdict(skipped=True)
    verdict = Verdict(situation=oracle.script.get("SITUATION", FORCED))
    plain = "inductor"
    if verdict.situation in PATCHES:
        with first_compile(), PATCHES[verdict.situation]() as patched:
            ours = Trial(oracle, "mylib")
        verdict.met_its_mishap = verdict.situation in MISHAPS and patched.called
    elif inductor or verdict.situation == FORCED_WITH_CODE:
        ours = Trial(oracle, WithInductor(), ALWAYS)
    else:
        ours, plain = Trial(oracle, Recorder(), ALWAYS), inductor_without_code
    verdict.fused = ours.fused
    if ours.failures or ours.graphs > _fewest_graphs(oracle.script):
        baseline = Trial(oracle, plain)
        for key, detail in ours.failures.items():
            listed = verdict.inductors_own if key in baseline.failures else verdict.findings
            listed.setdefault(key[0], detail)
        if ours.graphs > baseline.graphs and ERROR not in baseline.failures:
            verdict.findings["graphs"] = f"{ours.graphs} graphs, where {baseline.graphs} would do"
    return verdict


def _fewest_graphs(script):
    """Unless it is told what is dynamic, Dynamo learns that from the second call."""
    first, *later = script["CALLS"]
    changed = {name for call in later for name in call if call[name] != first[name]}
    if "mark_dynamic" in script["call"].__code__.co_names:
        changed = {name for name in changed if isinstance(first[name], float)}
    return 2 if changed and not script["DYNAMIC"] else 1


class Trial:
    """One compiled run of all of a program's calls, on every draw."""

    def __init__(self, oracle, backend, options=None):
        self.failures, self.fused = {}, set()
        """The failures are by kind and result."""
        script = load(oracle.source)
        compiled = torch.compile(
            script["forward"], backend=backend, options=options, dynamic=script["DYNAMIC"]
        )
        errors._warned.clear()
        counters.clear()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", mylib.FallbackWarning)
            try:
                self.failures.update(
                    oracle.differences(lambda *at: results_of(script, compiled, *at))
                )
                with kernels_that_run() as ran:
                    results_of(script, compiled, 0, min(oracle.draws))
                self.fused = set(ran)
            except Exception as problem:
                words = re.sub(r"\s+", " ", str(problem))[:300]
                self.failures[ERROR] = f"{type(problem).__name__}: {words}"
        for warning in caught:
            words = str(warning.message)
            if issubclass(warning.category, mylib.FallbackWarning) and "planted" not in words:
                self.failures[WARNING] = words
        self.graphs = counters["stats"]["unique_graphs"]
        _reset()


def _reset():
    """Keeps the fake tensors' cache, which holds only shapes and saves much of a compile."""
    kept, FakeTensorMode.cache = FakeTensorMode.cache, {}
    torch.compiler.reset()
    FakeTensorMode.cache = kept

"""Running a program eagerly, in float64 and compiled, and saying where the three disagree."""

import itertools
import re
import warnings
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch._inductor.compile_fx import compile_fx_inner
from torch._subclasses.fake_tensor import FakeTensorMode

import mylib
from mylib.compile_backend.recorder import Recorder
from mylib.registry import errors
from mylib.tools.check.accuracy import Rule
from tests.helpers import ALWAYS, noise_like

# The accuracy rule is made for one kernel. In a whole program, right code can break it in two ways.
# A result that cancels is as noisy as its terms, which are near 1 here. So an error also has to be
# gross: this share of the result's size or of 1, which for float32 is still below float16's step.
GROSS = {torch.float32: 2e-5, torch.bfloat16: 4e-2}
# And a last bit can tip a lossy cast or a relu. That is luck, and strikes eager as often as us, so
# us alone on a quarter of the draws at most. A wrong graph is wrong on nearly all data.
DRAWS, NEARLY_ALL = 24, 20

_files = itertools.count()


class Refused(Exception):
    """Eager raises an error, or gives values that are not finite."""


@dataclass
class Verdict:
    findings: dict[str, str] = field(default_factory=dict)
    """What went wrong, by kind."""
    inductors_own: dict[str, str] = field(default_factory=dict)
    """The kinds that go wrong with no op of ours too."""
    fused: dict[str, int] = field(default_factory=dict)
    skipped: bool = False
    seconds: float = 0.0
    source: str = ""


class WithInductor(Recorder):
    def compile(self, *args):
        return super().compile(*args, lower=compile_fx_inner)


class WholeProgramRule(Rule):
    def __init__(self, eager, exact, gross):
        super().__init__([eager], [exact.double()])
        self._gross = gross

    def _slack(self, dtype, scale):
        return max(super()._slack(dtype, scale), self._gross * max(scale, 1))


def judge(source, inductor=False, options=ALWAYS):
    try:
        oracle = Oracle(source)
    except Refused:
        return Verdict(skipped=True)
    backend = WithInductor if inductor else Recorder
    ours = Trial(oracle, backend(), options)
    verdict = Verdict(fused=ours.backend.report().counts())
    if ours.failures or ours.graphs > _fewest_graphs(oracle.eager):
        baseline = Trial(oracle, backend(), options | {"mylib.only": []})
        for kind, detail in ours.failures.items():
            (verdict.inductors_own if kind in baseline.failures else verdict.findings)[kind] = (
                detail
            )
        if ours.graphs > baseline.graphs and "error" not in baseline.failures:
            verdict.findings["graphs"] = f"{ours.graphs} graphs, where {baseline.graphs} would do"
    return verdict


def _fewest_graphs(script):
    """Unless it is told what is dynamic, Dynamo learns that from the second call."""
    first, *later = script["CALLS"]
    changed = {name for call in later for name in call if call[name] != first[name]}
    if "mark_dynamic" in script["call"].__code__.co_names:
        changed = {name for name in changed if isinstance(first[name], float)}
    return 2 if changed and not script["DYNAMIC"] else 1


def load(source):
    """The program's globals. Each gets a file name of its own, by which Dynamo remembers sizes."""
    script = {"__name__": "program"}
    exec(compile(source, f"<program {next(_files)}>", "exec"), script)
    return script


def results_of(script, forward, call, draw):
    """The outputs, the gradients and the inputs afterwards, by name."""
    torch.default_generator.manual_seed(draw)
    inputs, outputs = script["call"](forward, **script["CALLS"][call])
    results = {f"output {index}": y for index, y in enumerate(outputs)}
    leaves = {f"gradient of {name}": x for name, x in inputs.items() if x.requires_grad}
    if leaves and (live := [y for y in outputs if y.grad_fn is not None and y.requires_grad]):
        gradients = torch.autograd.grad(
            live, list(leaves.values()), noise_like(live), materialize_grads=True
        )
        results |= zip(leaves, gradients, strict=True)
    results |= {f"input {name}": x for name, x in inputs.items()}
    return {name: x.detach() for name, x in results.items()}


def eager_results(script, draw=0):
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # such as that a write is deprecated
            calls = range(len(script["CALLS"]))
            results = [results_of(script, script["forward"], call, draw) for call in calls]
        if all(x.isfinite().all() for result in results for x in result.values()):
            return results
    except Exception as problem:
        raise Refused from problem
    raise Refused


class Oracle:
    """Eager's results, and those in float64. Casts to narrower types stay, as they are meant."""

    def __init__(self, source):
        self.source = source
        self.eager = load(source)
        widened = source.replace(".float()", ".double()")
        self._exact = load(widened.replace(".to(DTYPE)", ".to(DTYPE).double()"))
        self._gross = GROSS[torch.bfloat16 if "autocast" in source else self.eager["DTYPE"]]
        self._draws = {}
        self._results(0)

    def _results(self, draw):
        if draw not in self._draws:
            self._draws[draw] = eager_results(self.eager, draw), eager_results(self._exact, draw)
        return self._draws[draw]

    def differences(self, run):
        """For each call and result that is wrong on nearly all data, its kind and a description."""
        first = self._differences(run, 0)
        repeats = Counter(first.keys())
        for draw in range(1, DRAWS):
            if max(repeats.values(), default=-DRAWS) + DRAWS - draw < NEARLY_ALL:
                return []
            try:
                repeats.update(self._differences(run, draw).keys() & first.keys())
            except Refused:
                continue
        return [first[key] for key in first if repeats[key] >= NEARLY_ALL]

    def _differences(self, run, draw):
        found = {}
        for call, (eager, exact) in enumerate(zip(*self._results(draw), strict=True)):
            got = run(call, draw)
            for name in eager | got:
                if difference := self._difference(name, got.get(name), eager.get(name), exact):
                    kind, words = difference
                    found[call, name] = kind, f"{name} in call {call}: {words}"
        return found

    def _difference(self, name, got, eager, exact):
        kind = "gradient" if name.startswith("gradient") else "value"
        if got is None or eager is None:
            return kind, "it is missing" if got is None else "eager has none"
        if got.dtype != eager.dtype:
            return "dtype", f"{got.dtype}, where eager gives {eager.dtype}"
        if got.shape != eager.shape:
            return kind, f"shape {list(got.shape)}, where eager gives {list(eager.shape)}"
        if torch.equal(got, eager):
            return None
        if not got.is_floating_point():  # they are truncated floats
            got, eager = got.double(), eager.double()
        difference = WholeProgramRule(eager, exact[name], self._gross).difference([got])
        return difference and (kind, difference.describe("the value"))


class Trial:
    """One compiled run of all of a program's calls."""

    def __init__(self, oracle, backend, options):
        self.backend, self.failures = backend, {}
        script = load(oracle.source)
        compiled = torch.compile(
            script["forward"], backend=backend, options=options, dynamic=script["DYNAMIC"]
        )
        errors._warned.clear()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", mylib.FallbackWarning)
            try:
                for kind, detail in oracle.differences(
                    lambda *at: results_of(script, compiled, *at)
                ):
                    self.failures.setdefault(kind, detail)
            except Exception as problem:
                words = re.sub(r"\s+", " ", str(problem))[:300]
                self.failures["error"] = f"{type(problem).__name__}: {words}"
        for warning in caught:
            if issubclass(warning.category, mylib.FallbackWarning):
                self.failures["warning"] = str(warning.message)
        self.graphs = len(backend.journals)
        _reset()


def _reset():
    """Keeps the fake tensors' cache, which holds only shapes and saves much of a compile."""
    kept, FakeTensorMode.cache = FakeTensorMode.cache, {}
    torch.compiler.reset()
    FakeTensorMode.cache = kept

import gc
import logging
import os
import re
import sys

os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # idle threads would slow the other worker
# Or each new process starts a pool of compilers, and each new cache probes the compiler.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
os.environ.setdefault("MYLIB_TRUST_TIMINGS", "1")  # the other worker keeps the machine busy

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported

import mylib_entry.cli
from mylib.kernels.matmul.formats import declaration
from mylib.registry import errors
from mylib.registry.declare import catalog
from mylib.registry.steps import primitives
from tests import helpers

# A GPU runs these in no time.
SLOW_IN_THE_INTERPRETER = re.compile(
    r"test_matrix.py::test_(long_rows|changed_inputs_are_seen|gradients_by_layout)\[triton"
    r"|test_matrix.py::test_values_that_are_not_finite\[triton-inf"
    r"|test_matrix.py::test_gradients_by_size\[triton-dtype0-\w+_cumsum"
    r"|test_matrix.py::test_sizes\[triton-dtype1"
    r"|test_matrix.py::test_layouts\[triton-(reversed|offset|expanded last|channels|padded)"
    r"|test_kernels.py::test_loss_in_several_chunks\[triton-dtype1"
    r"|test_kernels.py::test_attention_masks\[triton-(nothing|padding|random|window)-150"
)


def pytest_configure():
    """Given pytest's handler, torch would print every graph at every stage of every compile."""
    trace = logging.getLogger("torch.__trace")
    add = trace.addHandler
    trace.addHandler = lambda x: None if type(x).__module__.startswith("_pytest") else add(x)


def pytest_itemcollected(item):
    if not torch.cuda.is_available() and SLOW_IN_THE_INTERPRETER.search(item.nodeid):
        item.add_marker("slow")


def pytest_collection_finish():
    """Spares the collector from walking over torch and transformers again and again."""
    gc.freeze()


@pytest.fixture(autouse=True)
def isolated():
    """Each test starts with the built-in ops, a fresh Dynamo, and no warning given yet."""
    before = {op.name for op in catalog.ops()}
    torch.manual_seed(0)
    errors._warned.clear()
    yield
    for op in catalog.ops():
        if op.name not in before:
            catalog.remove(op.name)
    for primitive in primitives.of_users():
        primitives.remove(primitive.name)
    declaration.remove_added()
    torch.compiler.reset()


@pytest.fixture(params=["cpp", pytest.param("triton", marks=pytest.mark.triton)])
def target(request):
    """Runs a test on the C++ kernels and on the Triton ones: "cpp", "gpu" or "interpreter"."""
    return "cpp" if request.param == "cpp" else request.getfixturevalue("triton_target")


@pytest.fixture
def triton_target(monkeypatch):
    """New tensors go to the GPU. Without one, CPU tensors go to Triton's interpreter."""
    pytest.importorskip("triton")
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    launches = []
    kind = JITFunction if torch.cuda.is_available() else InterpretedFunction
    run = kind.run
    monkeypatch.setattr(kind, "run", lambda *a, **k: launches.append(a[0]) or run(*a, **k))
    monkeypatch.setattr(helpers, "launches", launches)
    if torch.cuda.is_available():
        with torch.device("cuda"):
            yield "gpu"
    else:
        monkeypatch.setenv("MYLIB_INTERPRET", "1")
        _patch_the_language_once_a_launch(monkeypatch, launches)
        yield "interpreter"


def _patch_the_language_once_a_launch(monkeypatch, launches):
    """The interpreter does it again at each call of a device function, in half of its time."""
    from triton.runtime import interpreter

    patch, scopes = interpreter._patch_lang, {}

    def once(function):
        key = len(launches), id(function.__globals__)
        if key not in scopes:
            scopes[key] = patch(function)
        return scopes[key]

    monkeypatch.setattr(interpreter, "_patch_lang", once)


@pytest.fixture
def verdict_folder(tmp_path, monkeypatch):
    """Empty verdicts, beside the usual builds."""
    from mylib.compile_backend.select import verdicts

    monkeypatch.setattr(verdicts, "_folder", lambda: tmp_path / "verdicts")
    return tmp_path / "verdicts"


@pytest.fixture
def no_codegen(monkeypatch, verdict_folder):
    """The backend generates no code, and our kernels win every race."""
    from mylib.compile_backend import torch_private
    from mylib.compile_backend.entry import Backend
    from mylib.compile_backend.select import timing

    compile = Backend.compile

    def quickly(self, compilation, module, inputs, config, *_):
        with torch_private.uncached(), torch_private.eager_backward():
            return compile(self, compilation, module, inputs, config, torch_private.lower_to_python)

    monkeypatch.setattr(Backend, "compile", quickly)
    monkeypatch.setattr(timing, "race", lambda *_: [1, 2])


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs `mylib` in this process and in an empty folder. Gives its exit status and output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["mylib", *map(str, words)])
        with pytest.raises(SystemExit) as stop:
            mylib_entry.cli.main()
        return stop.value.code, capsys.readouterr().out

    yield run
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture(autouse=True)
def usual_threads():
    usual = torch.get_num_threads()
    yield
    torch.set_num_threads(usual)


@pytest.fixture
def seven_threads():
    torch.set_num_threads(7)


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)

"""The command line, the guide and the example plugin."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

import mylib
from tests.helpers import python

ROOT = Path(__file__).parents[2]
TARGET = """
import torch
def make():
    print("noise")
    return torch.nn.Linear(8, 8), (torch.randn(4, 8),)
def wrong():
    return 3
"""
OPS = """
import mylib, torch
@mylib.fused_op("demo::wave")
def wave(x: torch.Tensor, *, floor: float = -float("inf")) -> torch.Tensor:
    "<b>\\x1b[2J"
    return x.sin()
wave.kernel("cpu")(lambda x, floor: x.cos())
"""


@pytest.fixture(autouse=True)
def files(tmp_path):
    (tmp_path / "model.py").write_text(TARGET)
    (tmp_path / "mine.py").write_text(OPS)
    (tmp_path / "broken.py").write_text("import torch\n1 / 0")


@pytest.mark.core
def test_help_imports_no_torch():
    code = """
        import atexit, sys, mylib_entry.cli
        atexit.register(lambda: print("torch" in sys.modules))
        sys.argv[1:] = ["--help"]
        mylib_entry.cli.main()
    """
    out = python(code).stdout
    assert out.split()[-1] == "False"
    for name in (
        "list",
        "show",
        "explain",
        "check",
        "bench",
        "profile",
        "doctor",
        "build",
        "verdicts",
        "serve",
    ):
        assert f" {name} " in out


def test_bench_command(command):
    code, out = command("bench", "model.py:make", "--seconds", "0", "--json")
    data = json.loads(out)
    assert (code, list(data["timings"])) == (0, ["eager", "inductor", "mylib"])
    assert (
        data["speedup"]
        == data["timings"]["inductor"]["median_ms"] / data["timings"]["mylib"]["median_ms"]
    )
    assert "vs Inductor" in command("bench", "model.py:make", "--seconds", "0")[1]
    assert callable(mylib.bench)


def test_explain_command(command):
    code, out = command("explain", "model.py:make", "--json")
    assert (code, json.loads(out)["decisions"][0]["op"]) == (0, "mylib::linear")
    out = command("explain", "model.py:make", "--train", "--option", "mylib.select=always")[1]
    assert re.search("backward +mylib::linear +1 +fused: kernel cpp\n", out)
    assert "pass --import" in out
    assert "--import" not in command("explain", "model.py:make", "--import", "mine.py")[1]


@pytest.mark.core
def test_verdicts_fit_the_terminal(command, verdict_folder, monkeypatch):
    command("explain", "model.py:make")
    monkeypatch.setenv("COLUMNS", "70")
    out = command("verdicts", "list")[1]
    assert re.search(r"\nmylib::linear +cpp +(taken|declined) .* float32\[4,8\]", out)
    assert max(map(len, out.splitlines())) <= 70


@pytest.mark.core
def test_the_catalogue_fits_its_schema(command):
    data = json.loads(
        command("list", "--import", "mine.py", "--json")[1], parse_constant=pytest.fail
    )
    jsonschema.validate(data, json.loads(command("list", "--schema")[1]))
    assert (data["format"], data["ops"][0]["name"]) == (1, "demo::wave")
    assert json.loads(command("show", "linear", "--json")[1])["kernels"][0]["name"] == "cpp"
    for words in (["list"], ["show", "demo::wave"]):
        assert "<b>\\x1b[2J" in command(*words)[1]


def test_the_op_reference_is_current(command):
    assert command("list", "--markdown")[1] == (ROOT / "docs/reference.md").read_text()


@pytest.mark.core
def test_check_fails_on_a_wrong_kernel(command):
    code, out = command("check", "demo::wave", "--import", "mine", "--json")
    assert (code, json.loads(out)["ops"][0]["failures"][0]["kind"]) == (1, "wrong value")


def test_build_and_doctor(command):
    code, out = command("build", "rms_norm", "layer_norm", "--json")
    binaries = json.loads(out)["binaries"].items()
    built = {Path(source).name: Path(binary).is_file() for source, binary in binaries}
    assert (code, built) == (0, {"norm.cpp": True, "runtime.cpp": True})
    code, out = command("doctor", "--json")
    assert (code, json.loads(out)["builds"] > 0) == (0, True)
    assert "mylib verdicts clear" in command("doctor")[1]


def test_doctor_without_a_compiler(command, monkeypatch):
    monkeypatch.setenv("CXX", "/no/such/compiler")
    code, out = command("doctor")
    assert (code, "no working C++ compiler" in out) == (1, True)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("bench missing.py:make", "no file missing.py"),
        ("bench model.py", "model.py:function"),
        ("bench model.py:absent", "no function `absent`"),
        ("bench model.py:wrong", "must return (model, args)"),
        ("bench ./no/such/folder", "Cannot load"),
        ("bench --op rope --sizes 7", "the last axis is odd"),
        ("bench --op glu --sizes 1,x", "--sizes"),
        ("bench --op glu --fix 99=4", "no axis of 99"),
        ("bench --plot a.png", "--op"),
        ("explain model.py:make --draw a.png", ".svg or .html"),
        ("explain model.py:make --draw no/a.svg", "no folder no"),
        ("show atention", "Did you mean 'attention'"),
        ("list --import broken.py", "broken.py:2: ZeroDivisionError"),
        ("list --import no_such_module", "Cannot import"),
        ("check glu --arch sm_12", "Unknown architecture"),
        ("check glu --dtype float16", "it needs --arch"),
        ("serve --port 99999", "--port"),
        ("check demo::wave", "that is --import"),
        ("profile model.py:make --scaffold model.py", "model.py is no folder"),
        ("profile model.py:make --option max_autotun=true", "max_autotun"),
        ("show", "Missing argument"),
        ("lst", "No such command"),
    ],
)
@pytest.mark.core
def test_a_users_error_is_one_line(command, line, words):
    if words == "Cannot load":
        pytest.importorskip("transformers")
    message, _ = command(*line.split())
    assert words in message
    assert "\n" not in message


@pytest.mark.slow
def test_the_guide(command, tmp_path, verdict_folder):
    text, outputs = (ROOT / "docs/guide.md").read_text(), []
    for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language != "sh":
            (tmp_path / block.split()[1]).write_text(block)
        for program, *words in map(shlex.split, block.splitlines() if language == "sh" else ()):
            if program == "mylib":
                code, out = command(*words)
                assert code == 0, out
                outputs.append(out)
            else:
                subprocess.run([sys.executable, *words], check=True)
    profiled, checked, explained, model, sweep = outputs
    assert re.search(r"\n1 +model.py:\d+ +\* +cummax, tanh", profiled)
    assert checked.startswith("mine::fused_cummax: ok")
    assert re.search(r"model.py:\d+ +\* +inference +mine::fused_cummax +4 .*cpp took", explained)
    assert "vs Inductor" in model
    assert "x=float32[3, 512, 512]" in sweep
    assert (tmp_path / "sizes.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_example_plugin_beside_a_broken_one(tmp_path):
    pytest.importorskip("triton")
    site = tmp_path / "site"
    install = ["pip", "install", "-q", "--no-index", "--no-build-isolation", "--target", site]
    subprocess.run([sys.executable, "-m", *install, ROOT / "examples/plugin"], check=True)
    (site / "half.py").write_text(OPS + "raise OSError('planted')")
    (site / "half-1.dist-info").mkdir()
    (site / "half-1.dist-info/METADATA").write_text("Name: half\nVersion: 1\n")
    (site / "half-1.dist-info/entry_points.txt").write_text("[mylib.ops]\nhalf = half\n")
    code = """
        import torch
        model = lambda x: x + torch.sin(3 * x).square() / 3
        torch.compile(model, backend="mylib")
        assert hasattr(torch.ops.demo, "snake") and not hasattr(torch.ops.demo, "wave")

        import mylib, os
        x = torch.randn(9, requires_grad=True)
        report = mylib.explain(model, x, options={"mylib.select": "always"})
        report.require({"demo::snake": 1, "demo::snake_backward": 1})
        os.environ["MYLIB_INTERPRET"] = str(int(not torch.cuda.is_available()))
        result = mylib.check("demo::snake")
        assert result.ok and not result.skipped, result
        assert {"kernel cpp", "backward kernel cuda"} <= result.trials.keys()
    """
    path = os.pathsep.join([str(site), *sys.path])
    assert python(code, PYTHONPATH=path).stderr.count("plugin half (half) is left out") == 1

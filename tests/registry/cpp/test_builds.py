"""C++ builds. A script stands in for the compiler wherever only the cache's behaviour is tested."""

import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor, randn

import mylib
from mylib.compile_backend.select import builds, verdicts
from mylib.registry import errors
from mylib.registry.cpp import toolchain
from mylib.registry.cpp.build import build
from mylib.registry.cpp.parts import Part
from mylib.registry.host import cache, compilers, machine
from tests.helpers import ALWAYS, fused, kernels_that_run, python

REAL_COMPILER = shlex.join(compilers.compiler())
KERNEL = """
#include <ATen/core/Tensor.h>
#include "factor.h"

at::Tensor scaled(const at::Tensor& x, double scale) {
  at::Tensor out = x.contiguous().clone();
  for (int64_t i = 0; i < out.numel(); ++i) out.data_ptr<float>()[i] *= scale * FACTOR;
  return out;
}
"""
COMPILER = """#!/bin/sh
[ "$1" = --version ] && exit 0
for last; do :; done
echo run >> "$0.log"
echo half > "$last"
sleep "${PAUSE:-0}"
echo whole > "$last"
"""
BUILD = """
import pathlib, sys
from mylib.registry.cpp.build import build
print(build(pathlib.Path(sys.argv[1]), ""))
"""


def scaled(x: Tensor, scale: float = 2.0) -> Tensor:
    return x.abs() * scale


@pytest.fixture
def source(tmp_path, monkeypatch):
    folder = tmp_path / "a folder's name"
    folder.mkdir()
    (folder / "kernel.cpp").write_text(KERNEL)
    (folder / "factor.h").write_text("#define FACTOR 1\n")
    monkeypatch.setenv("MYLIB_CACHE_DIR", str(folder / "the cache"))
    return folder / "kernel.cpp"


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """Counts the runs of the stand-in compiler."""
    script, log = tmp_path / "compiler", tmp_path / "compiler.log"
    script.write_text(COMPILER)
    script.chmod(0o755)
    log.touch()
    monkeypatch.setenv("CXX", str(script))
    return lambda: len(log.read_text().split())


def start_build(source, pause):
    environment = os.environ | {"PAUSE": str(pause)}
    command = [sys.executable, "-c", BUILD, source]
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, start_new_session=True
    )


def test_users_kernel_is_built_called_from_cpp_and_replaced(source):
    x = randn(5).abs()
    for factor in (1, 3):
        source.with_name("factor.h").write_text(f"#define FACTOR {factor}\n")
        op = mylib.fused_op("demo::scaled")(scaled)
        op.cpp_kernel(source)
        with kernels_that_run() as ran:
            assert torch.equal(op(x), x * (2 * factor))
        assert ran
        assert torch._C._dispatch_has_kernel_for_dispatch_key("demo::scaled__cpp", "CPU")
        if factor == 1:
            assert fused(lambda x: x.abs() / 2, x).counts() == {"demo::scaled": 1}


def test_compile_error_gives_one_warning_and_the_right_result(source):
    source.with_name("factor.h").write_text('#include "not_there.h"\n')
    op, x = mylib.fused_op("demo::scaled")(scaled), randn(5)
    op.cpp_kernel(source)
    with pytest.warns(mylib.FallbackWarning, match="not_there.h") as caught:
        assert torch.equal(op(x), scaled(x))
        assert not fused(scaled, x, options={"mylib.select": "always"}).counts()
    assert sum(w.category is mylib.FallbackWarning for w in caught) == 1
    with pytest.raises(Exception, match=r"not_there\.h"):
        fused(scaled, x, options=ALWAYS)


def test_a_compilers_error_keeps_its_lines_and_cannot_steer_a_terminal(source, command):
    source.with_name("factor.h").write_text('#include "not_there.h" // \x1b[2J\n')
    op = mylib.fused_op("demo::scaled")(scaled)
    op.cpp_kernel(source)
    with pytest.warns(mylib.FallbackWarning) as caught:
        report = fused(scaled, randn(5), options={"mylib.select": "always"})
    warning = caught.pop(mylib.FallbackWarning).message
    shown = [str(warning), str(report), command("check", op.name)[1], command("build", op.name)[0]]
    shown.append(warnings.formatwarning(warning, type(warning), "", 0))  # the command's
    for text in shown:
        lines = text.splitlines()
        quoted = next(i for i, line in enumerate(lines) if '#include "not_there.h"' in line)
        assert lines[quoted].index('"not_there.h"') == lines[quoted + 1].index("^")
        assert "\x1b" not in text


def test_no_compiler(tmp_path):
    code = """
        import pytest, torch, mylib
        x, w = torch.randn(9, 8), torch.randn(7, 8)
        function = lambda x, w: (x @ w.T).relu().sin()
        assert torch.equal(torch.compile(function, backend="mylib")(x, w), function(x, w))
        assert torch.equal(mylib.ops.linear(x, w), x @ w.T)
        with pytest.raises(Exception, match="no working C"):
            torch.compile(function, backend="mylib", options={"mylib.strict": True})(x, w)
    """
    result = python(code, CXX="/no/such/compiler", MYLIB_CACHE_DIR=tmp_path)
    assert result.stderr.count("FallbackWarning: mylib found no working C++ compiler") == 1


def test_cache_hits_until_an_input_changes(source, compiles, monkeypatch):
    first = build(source, "")
    assert (build(source, ""), compiles()) == (first, 1)
    source.with_name("factor.h").write_text("#define FACTOR 2\n")
    build(source, "")
    monkeypatch.setattr("mylib.registry.host.machine.instruction_set", lambda: "another")
    build(source, "")
    monkeypatch.setattr(torch, "__version__", "9.9")
    build(source, "")
    assert compiles() == 4


def test_apples_clang_gets_openmp_in_its_own_way(monkeypatch):
    assert "-Xclang" not in toolchain.code_flags()
    monkeypatch.setattr(toolchain, "identity", lambda: "c++: Apple clang version 17.0.0")
    monkeypatch.setattr(toolchain, "sys", SimpleNamespace(platform="darwin"))
    assert "-Xclang -fopenmp" in " ".join(toolchain.code_flags())
    assert "-lomp" in toolchain.torch_flags()


def test_each_compiler_has_its_own_build(source, compiles, tmp_path, monkeypatch):
    first = build(source, "")
    monkeypatch.setenv("CXX", f"env {tmp_path / 'compiler'}")
    second = build(source, "")
    (tmp_path / "compiler").write_text(COMPILER.replace("&& exit", "&& echo newer && exit"))
    compilers.version.cache_clear()
    assert len({first, second, build(source, "")}) == compiles() == 3


def test_a_build_serves_a_machine_with_no_compiler(source, compiles, monkeypatch):
    binary = build(source, "")
    monkeypatch.setenv("CXX", "/no/such/compiler")
    assert build(source, "") == binary
    with pytest.raises(mylib.BuildError, match="no working C"):
        build(source, "another binding")


def test_a_native_build_serves_only_its_processor(source, compiles, monkeypatch):
    monkeypatch.setenv("MYLIB_CXXFLAGS", "-march=native")
    first = build(source, "")
    monkeypatch.setattr(machine, "processor", lambda: "another")
    assert build(source, "") != first


@pytest.fixture
def homeless(source, tmp_path, monkeypatch):
    """Gives the cache that such a user should get."""
    for name in ("HOME", "XDG_CACHE_HOME", "MYLIB_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / f"mylib-uid{os.getuid()}"


@pytest.mark.parametrize("chosen", ["", "~/cache"])
def test_no_home_directory(source, compiles, homeless, command, monkeypatch, chosen):
    monkeypatch.setenv("MYLIB_CACHE_DIR", chosen)
    assert build(source, "").is_relative_to(homeless)
    assert f"{homeless}: 1 build(s)" in command("doctor")[1]
    assert command("verdicts") == (0, "Nothing has been measured.\n")
    op = mylib.fused_op("demo::scaled")(scaled)
    op.kernel("cpu", profitable=lambda x, scale: True)(scaled)
    assert fused(scaled, randn(5), options={"mylib.strict": True}).counts()


@pytest.mark.parametrize("fault", ["open to all", "a link", "another's"])
def test_no_binary_comes_from_a_folder_that_others_can_fill(
    source, compiles, homeless, monkeypatch, fault
):
    build(source, "")
    if fault == "open to all":
        homeless.chmod(0o777)
    elif fault == "a link":
        homeless.symlink_to(homeless.rename(homeless.with_name("elsewhere")))
    else:
        other = os.getuid() + 1
        homeless.rename(homeless.with_name(f"mylib-uid{other}"))
        monkeypatch.setattr(os, "getuid", lambda: other)
    build(source, "")
    assert compiles() == 2


def test_binary_cut_short_is_rebuilt(source, compiles):
    build(source, "").write_text("wh")
    assert build(source, "").read_text() == "whole\n"
    assert compiles() == 2


def test_unwritable_cache(source, compiles, monkeypatch, capsys):
    monkeypatch.setenv("MYLIB_CACHE_DIR", str(source / "below a file"))
    assert build(source, "").read_text() == "whole\n"
    assert "set MYLIB_CACHE_DIR" in capsys.readouterr().err


def test_full_cache(source, compiles, tmp_path, capsys):
    full = 'case "$last" in *"the cache"*) echo "No space left on device" >&2; exit 1;; esac\n'
    (tmp_path / "compiler").write_text(COMPILER.replace("echo half", full + "echo half"))
    assert build(source, "").read_text() == "whole\n"
    assert "no space left" in capsys.readouterr().err


def test_four_first_builds_compile_once(source, compiles):
    processes = [start_build(source, 2) for _ in range(4)]
    assert len({process.communicate(timeout=300)[0] for process in processes}) == 1
    assert [process.returncode for process in processes] == [0] * 4
    assert compiles() == 1


def test_killed_build_blocks_nobody(source, compiles):
    process = start_build(source, 300)
    while not compiles() and process.poll() is None:
        time.sleep(0.05)
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    assert build(source, "").read_text() == "whole\n"
    assert compiles() == 2


KILLS = {
    "Ctrl-C": "kill -INT $$",
    "the driver": "kill -KILL $$",
    "below a wrapper": "exit 143",
    "below GCC": "echo 'g++: fatal error: Killed signal terminated program cc1plus' >&2; exit 1",
    "below clang": "echo 'clang: error: clang frontend command failed due to signal' >&2; exit 1",
}


def kill_compiles(tmp_path, how, count):
    """The stand-in ends like that in its first runs. After them it makes a real library."""
    text = COMPILER.partition("echo half")[0]
    text += f'if [ "$(wc -l < "$0.log")" -le {count} ]; then {how}; fi\n'
    text += f'echo "int found;" | {REAL_COMPILER} -x c++ -shared -fPIC - -o "$last"\n'
    (tmp_path / "compiler").write_text(text)


@pytest.mark.parametrize("how", KILLS)
def test_a_killed_compiler_is_started_again(source, compiles, tmp_path, how, request):
    # A background job ignores Ctrl-C, and so would its children.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    kill_compiles(tmp_path, KILLS[how], 2)
    kernel, part = mylib.fused_op("demo::scaled")(scaled), Part(source)
    kernel.cpp_kernel(source)
    builds.together(kernel.kernels)
    with pytest.raises(mylib.BuildError, match="signal"):
        part.address("found")
    assert kernel.kernels[0].body.try_to_build()
    assert part.address("found")


def test_a_compiler_that_is_always_killed_is_not_started_by_every_call(source, compiles, tmp_path):
    kill_compiles(tmp_path, KILLS["the driver"], 100)
    op, x = mylib.fused_op("demo::scaled")(scaled), randn(5)
    op.cpp_kernel(source)
    with pytest.warns(mylib.FallbackWarning, match="signal"):
        for _ in range(20):
            assert torch.equal(op(x), scaled(x))
    assert 1 < compiles() < 10


def test_a_killed_build_of_a_primitive_does_not_settle_a_calls_kernel(monkeypatch):
    def killed(name):
        raise errors.CompilerKilled("A signal ended it.")

    arguments = randn(3, 13), [randn(11, 13)], "tanh(x)"
    with monkeypatch.context() as patch, pytest.warns(mylib.FallbackWarning, match="signal"):
        patch.setattr("mylib.registry.steps.native.address", killed)
        mylib.kit.product(*arguments)
    with kernels_that_run() as ran:
        mylib.kit.product(*arguments)
    assert ran


def open_to_all(path):
    path.chmod(0o777)


def open_to_a_group(path):
    os.chown(path, -1, 54321)
    path.chmod(0o775)


def give_away(path):
    os.chown(path, 54321, -1)


as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
EXPOSURES = [open_to_all, *(pytest.param(x, marks=as_root) for x in (open_to_a_group, give_away))]


@pytest.mark.parametrize("expose", EXPOSURES)
@pytest.mark.parametrize("level", range(5), ids=["binary", "build", "builds", "cache", "parent"])
def test_a_cache_that_others_can_change_is_refused(
    homeless, source, compiles, monkeypatch, expose, level
):
    monkeypatch.setenv("MYLIB_CACHE_DIR", str(source.parent / "cache"))
    planted = build(source, "")
    expose([planted, *planted.parents][level])
    with pytest.warns(mylib.FallbackWarning, match="MYLIB_TRUST_CACHE") as caught:
        assert build(source, "").is_relative_to(homeless)
        assert build(source, "").is_relative_to(homeless)
    assert (len(caught), compiles()) == (1, 2)
    monkeypatch.setenv("MYLIB_TRUST_CACHE", "1")
    assert build(source, "") == planted


def test_a_link_is_followed_to_the_folder_that_others_can_change(homeless, source, monkeypatch):
    (source.parent / "open" / "verdicts").mkdir(parents=True)
    (source.parent / "cache").mkdir()
    (source.parent / "cache" / "verdicts").symlink_to("../open/verdicts")
    monkeypatch.setenv("MYLIB_CACHE_DIR", str(source.parent / "cache"))
    assert verdicts._folder().is_relative_to(source.parent)
    open_to_all(source.parent / "open")
    with pytest.warns(mylib.FallbackWarning, match="open is writable by all"):
        assert verdicts._folder().is_relative_to(homeless)


def test_commands_name_a_refused_cache(homeless, tmp_path, command, monkeypatch):
    (tmp_path / "open").mkdir()
    (tmp_path / "open").chmod(0o1777)
    monkeypatch.setenv("MYLIB_CACHE_DIR", str(tmp_path / "open"))
    assert "writable by all" in command("build", "glu")[0]
    with pytest.warns(mylib.FallbackWarning):
        status, shown = command("doctor")
    assert status == 1
    assert "writable by all" in shown


def test_what_we_create_passes_under_any_umask(source, compiles, monkeypatch):
    source.parent.chmod(0o1777)  # as /tmp
    monkeypatch.setenv("MYLIB_CACHE_DIR", str(source.parent / "new" / "cache"))
    usual = os.umask(0)
    try:
        binary, epoch = build(source, ""), verdicts.epoch()
    finally:
        os.umask(usual)
    assert (build(source, ""), verdicts.epoch(), compiles()) == (binary, epoch, 1)


@as_root
@pytest.mark.parametrize("members", [[], ["another"]])
def test_roots_cache_and_a_private_group_serve_a_user(source, compiles, monkeypatch, members):
    binary = build(source, "")
    monkeypatch.setattr(os, "geteuid", lambda: 12345)
    monkeypatch.setattr("pwd.getpwuid", lambda _: SimpleNamespace(pw_name="me", pw_gid=54321))
    monkeypatch.setattr("grp.getgrgid", lambda _: SimpleNamespace(gr_name="me", gr_mem=members))
    assert build(source, "") == binary
    open_to_a_group(binary.parent)
    assert (cache.why_refused("builds", binary.parent.name) is None) == (not members)

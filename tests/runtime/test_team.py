"""The threads of a plan's parallel region, apart from torch."""

import subprocess
from pathlib import Path

import pytest
import torch

from mylib.registry.cpp import toolchain
from mylib.registry.cpp.source import KIT

STRESS = Path(__file__).with_name("team_stress.cpp")
TEAMS = [(1, 1), (2, 2), (7, 7), (7, 3), (7, 1), (33, 33)]


def built(folder, *flags):
    includes = f"-I{folder}", f"-I{KIT}", f"-I{Path(torch.__file__).parent / 'include'}"
    command = [*toolchain.compiler(), "-std=c++20", "-pthread", *flags, *includes, STRESS]
    subprocess.run([*command, "-o", folder / "stress"], check=True)

    def run(threads, present, jobs):
        words = map(str, (folder / "stress", threads, present, jobs))
        result = subprocess.run([*words], capture_output=True, text=True, timeout=600)
        return result.returncode, result.stdout + result.stderr

    return run


def test_every_task_runs_once_whichever_threads_arrive(tmp_path):
    run = built(tmp_path, "-O1")
    for team in TEAMS:
        assert run(*team, 200) == (0, "")


@pytest.mark.thread_sanitizer
def test_it_has_no_race(tmp_path):
    run = built(tmp_path, "-O1", "-g", "-fsanitize=thread")
    for team in TEAMS:
        assert run(*team, 5000) == (0, "")


@pytest.mark.thread_sanitizer
@pytest.mark.parametrize("access", ["is_busy.load(", "if (offer_.load("])
def test_a_weaker_ordering_would_show(access, tmp_path):
    """On x86 the values stay right, so only the sanitizer tells what Arm would do."""
    header = (KIT / "mylib" / "team.h").read_text()
    assert header.count(access) == 1
    (tmp_path / "mylib").mkdir()
    weaker = header.replace(access, f"{access}std::memory_order_relaxed")
    (tmp_path / "mylib" / "team.h").write_text(weaker)
    _, report = built(tmp_path, "-O1", "-g", "-fsanitize=thread")(2, 2, 5000)
    assert "data race" in report

"""The `mylib` command. Only a command that runs imports torch, so `--help` answers at once."""

import os
import sys
import traceback
import warnings
from pathlib import Path
from typing import Any

import typer

from mylib_entry.cli.commands import app


def main() -> None:
    """Every error ends as one line, but for a compiler's."""
    warnings.formatwarning = _warning
    try:
        status = app(sys.argv[1:] or ["--help"], prog_name="mylib", standalone_mode=False)
    except typer.Abort:
        status = 130
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 1
    except Exception as problem:
        if os.environ.get("MYLIB_TRACEBACK") == "1":
            raise
        build = _failed_build(problem)
        status = f"mylib: {_printable(str(build or _explained(problem)), keep_lines=bool(build))}"
    sys.exit(status or 0)


def _failed_build(problem: BaseException | None) -> BaseException | None:
    """Dynamo and Inductor wrap what a backend raises."""
    while problem is not None and type(problem).__name__ != "BuildError":
        problem = getattr(problem, "inner_exception", None)
    return problem


def _explained(problem: Exception) -> str:
    if usage := getattr(problem, "format_message", None):
        return f"{usage()} See --help."
    if type(problem).__module__.partition(".")[0] == "mylib" or isinstance(problem, OSError):
        return str(problem)
    frames = traceback.extract_tb(problem.__traceback__)
    packages = sys.prefix, sys.base_prefix, str(Path(__file__).parents[2] / "mylib"), "<"
    users = [frame for frame in frames if not frame.filename.startswith(packages)]
    where = f"{users[-1].filename}:{users[-1].lineno}: " if users else ""
    text = str(problem).strip().partition("\n")[0]
    return f"{where}{type(problem).__name__}: {text} (MYLIB_TRACEBACK=1 shows the traceback)"


def _warning(message: Any, *_: Any, **__: Any) -> str:
    is_ours = type(message).__name__ == "FallbackWarning"
    return f"mylib: warning: {_printable(str(message), keep_lines=is_ours)}\n"


def _printable(text: str, keep_lines: bool) -> str:
    from mylib.registry.text import printable, printable_lines

    return printable_lines(text, indent="    ") if keep_lines else printable(text)

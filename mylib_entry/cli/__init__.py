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
    """Every error ends as one line."""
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
        status = f"mylib: {_printable(_explained(problem))}"
    sys.exit(status or 0)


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
    return f"mylib: warning: {_printable(str(message))}\n"


def _printable(text: str) -> str:
    from mylib.registry.text import printable

    return printable(text)

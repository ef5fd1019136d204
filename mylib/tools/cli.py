"""The `mylib` command."""

import contextlib
import enum
import json
import os
import sys
from typing import Annotated

import torch
import typer

import mylib
from mylib.registry import catalog
from mylib.registry.text import printable
from mylib.tools import targets, workloads
from mylib.tools.errors import BadTarget, Mismatch

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


class Dtype(str, enum.Enum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


Target = Annotated[
    str | None,
    typer.Argument(
        help="A Hugging Face model name, or file.py:function that returns a model and its inputs. "
        "Without it, a built-in transformer.",
        show_default=False,
    ),
]
Batch = Annotated[int, typer.Option(min=1, help="For a Hugging Face model: the batch size.")]
Length = Annotated[int, typer.Option(min=1, help="For a Hugging Face model: tokens per row.")]
Precision = Annotated[Dtype, typer.Option(help="For a Hugging Face model: its dtype.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON in place of a table.")]


@app.callback()
def _() -> None:
    """A torch.compile backend with a registry of fused ops."""


@app.command()
def bench(
    target: Target = None,
    batch: Batch = 1,
    length: Length = 128,
    dtype: Precision = Dtype.float32,
    seconds: Annotated[float, typer.Option(min=0, help="How long to time for.")] = 10.0,
    as_json: AsJson = False,
) -> None:
    """Time eager, Inductor and mylib side by side."""
    with contextlib.redirect_stdout(sys.stderr):  # what the model prints is not our data
        work = workloads.load(target, batch, length, getattr(torch, dtype.value))
        result = mylib.bench(work.model, work.args, work.kwargs, seconds=seconds)
    result.name = target or "built-in transformer"
    print(result.model_dump_json(indent=2) if as_json else result)


@app.command()
def explain(
    target: Target = None,
    batch: Batch = 1,
    length: Length = 128,
    dtype: Precision = Dtype.float32,
    as_json: AsJson = False,
) -> None:
    """Show what is fused in a model, what is not, and why."""
    with contextlib.redirect_stdout(sys.stderr), torch.no_grad():
        work = workloads.load(target, batch, length, getattr(torch, dtype.value))
        report = mylib.explain(work.model, work.args, work.kwargs)
    data = {
        "format": 1,
        "counts": report.counts(),
        "decisions": [d.model_dump() for d in report.decisions],
    }
    print(json.dumps(data, indent=2) if as_json else report)


@app.command()
def check(
    arch: Annotated[list[str], typer.Option(help="A GPU to compile for, such as sm_90.")],
    ops: Annotated[list[str] | None, typer.Argument(help="By default, every op.")] = None,
    imports: Annotated[
        list[str] | None, typer.Option("--import", help="A module or file that declares ops.")
    ] = None,
    jobs: Annotated[int, typer.Option(min=1, help="Processes.")] = os.cpu_count() or 1,
    as_json: AsJson = False,
) -> None:
    """Compile every Triton kernel for these GPUs, with no GPU, and show what each one uses."""
    with contextlib.redirect_stdout(sys.stderr):
        for source in imports or ():
            workloads.import_source(source)
        try:
            names = [catalog.find(name).name for name in ops or ()]
        except ValueError as problem:
            raise BadTarget(str(problem)) from None
        builds = targets.build_all(names or [op.name for op in catalog.ops()], arch, jobs)
    print(builds.model_dump_json(indent=2) if as_json else builds)
    raise typer.Exit(0 if builds.ok else 1)


def main() -> None:
    try:
        app()
    except (BadTarget, mylib.DeclarationError, Mismatch) as problem:
        sys.exit(f"mylib: {printable(str(problem))}")

"""The commands. Each imports what it needs when it runs."""

import json
import os
import re
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from mylib_entry.cli import verdicts
from mylib_entry.cli.options import (
    AsJson,
    Batch,
    Dtype,
    Imports,
    Jobs,
    Length,
    Ops,
    Options,
    Precision,
    Target,
    Train,
    compile_options,
    find_ops,
    has_users_ops,
    require_packages,
    show,
    users_code,
    writable,
)

_CORES = os.cpu_count() or 1

app = typer.Typer(
    help="A torch.compile backend with a registry of fused ops.",
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(verdicts.app, name="verdicts")


@app.command("list")
def list_ops(
    imports: Imports = None,
    as_json: AsJson = False,
    schema: Annotated[bool, Option("--schema", help="Print the JSON Schema of --json.")] = False,
    markdown: Annotated[bool, Option("--markdown", help="Print a reference page.")] = False,
) -> None:
    """List the registered ops."""
    with users_code(imports):
        from mylib.tools.sharing import catalogue

        ops = catalogue.current()
    if schema:
        print(json.dumps(ops.model_json_schema(), indent=2))
    elif markdown:
        print(ops.markdown())
    else:
        show(ops, as_json)


@app.command("show")
def show_op(
    op: Annotated[str, Argument(help="A bare name means a built-in op.")],
    imports: Imports = None,
    as_json: AsJson = False,
) -> None:
    """Show one op's signature, examples and kernels."""
    with users_code(imports):
        from mylib.tools.sharing import catalogue

        entry = catalogue.entry(find_ops([op])[0])
    print(json.dumps({"format": 1} | entry.model_dump(mode="json"), indent=2) if as_json else entry)


@app.command()
def explain(
    target: Target = None,
    imports: Imports = None,
    batch: Batch = 1,
    length: Length = 128,
    dtype: Precision = Dtype.float32,
    draw: Annotated[
        Path | None, Option(help="Draw the graphs to an .svg or .html file.", callback=writable)
    ] = None,
    train: Train = False,
    option: Options = None,
    as_json: AsJson = False,
) -> None:
    """Show what is fused in a model, what is not, and why."""
    options = compile_options(option)
    with users_code(imports):
        import torch

        import mylib
        from mylib.tools.explain import drawing
        from mylib.tools.models import workloads

        if draw:
            drawing.format_of(draw)
        work = workloads.load(target, batch, length, dtype.torch(), train)
        with torch.set_grad_enabled(train):
            report = mylib.explain(work.model, work.args, work.kwargs, options)
    decisions = [decision.model_dump() for decision in report.decisions]
    data = {"format": 1, "counts": report.counts(), "decisions": decisions}
    data["graph_breaks"] = [found.model_dump() for found in report.graph_breaks]
    print(json.dumps(data, indent=2) if as_json else report)
    if ".py:" in (target or "") and not as_json and not has_users_ops():
        print("\nOnly built-in ops were looked for. To declare your own, pass --import FILE.")
    if draw:
        report.draw(draw)


@app.command()
def verify(
    target: Target = None,
    imports: Imports = None,
    batch: Batch = 1,
    length: Length = 128,
    dtype: Precision = Dtype.float32,
    train: Train = False,
    option: Options = None,
    as_json: AsJson = False,
) -> None:
    """Compare a compiled model with eager, and name the site at fault."""
    options = compile_options(option)
    with users_code(imports):
        import torch

        import mylib
        from mylib.tools.models import workloads

        work = workloads.load(target, batch, length, dtype.torch(), train)
        with torch.set_grad_enabled(train):
            result = mylib.verify(work.model, work.args, work.kwargs, options)
        if train and not result.gradients:
            result.notes.append("No output needs a gradient, so none was compared.")
    show(result, as_json)
    raise typer.Exit(0 if result.ok else 1)


@app.command()
def check(
    ops: Ops = None,
    imports: Imports = None,
    arch: Annotated[
        list[str] | None,
        Option(help="In place of the checks, compile the Triton kernels for a GPU such as sm_90."),
    ] = None,
    dtype: Annotated[
        list[Dtype] | None, Option(help="With --arch: compile for these alone.")
    ] = None,
    jobs: Jobs = _CORES,
    as_json: AsJson = False,
) -> None:
    """Verify ops against their references, or compile their Triton kernels with no GPU."""
    if dtype and not arch:
        raise typer.BadParameter("it needs --arch.", param_hint="--dtype")
    with users_code(imports):
        from mylib.tools.check import check_all, gpu_builds

        found, only = find_ops(ops), [kind.value for kind in dtype or ()]
        result = gpu_builds.build_all(found, arch, jobs, only) if arch else check_all(found)
    show(result, as_json)
    raise typer.Exit(0 if result.ok else 1)


@app.command()
def bench(
    target: Target = None,
    imports: Imports = None,
    batch: Batch = 1,
    length: Length = 128,
    dtype: Precision = Dtype.float32,
    op: Annotated[str | None, Option(help="Time this op over --sizes, not a model.")] = None,
    sizes: Annotated[str, Option(help="For the long axes of the op's example.")] = "64,256,1024",
    fix: Annotated[
        list[str] | None, Option(help="24=64 gives the example's axes of 24 the size 64.")
    ] = None,
    cuda: Annotated[bool, Option("--cuda", help="Time the op on the GPU.")] = False,
    plot: Annotated[
        Path | None, Option(help="Plot the op's times to this file.", callback=writable)
    ] = None,
    seconds: Annotated[float, Option(min=0, help="How long to time for.")] = 10.0,
    train: Train = False,
    option: Options = None,
    as_json: AsJson = False,
) -> None:
    """Time eager, Inductor and mylib side by side."""
    if (op and (target or train or option)) or (not op and (plot or fix or cuda)):
        raise typer.BadParameter("give a model, or --op with --sizes, --fix, --cuda and --plot.")
    options = compile_options(option)
    steps = _numbers("--sizes", sizes, r"[1-9]\d*(,[1-9]\d*)*", "64,256")
    fixed = [_numbers("--fix", pair, r"\d+=[1-9]\d*", "24=64") for pair in fix or ()]
    with users_code(imports):
        import mylib
        from mylib.tools.bench.sweep import sweep
        from mylib.tools.models import workloads

        if plot:
            require_packages("bench", "matplotlib")
        if op is None:
            work = workloads.load(target, batch, length, dtype.torch(), train)
            given = work.model, work.args, work.kwargs
            result = mylib.bench(*given, options=options, seconds=seconds, train=train)
            result.name = target or "built-in transformer"
        else:
            how = {pair[0]: pair[1] for pair in fixed}, dtype.torch(), "cuda" if cuda else "cpu"
            swept = sweep(find_ops([op])[0], steps, *how, seconds)
    show(result if op is None else swept, as_json)
    if plot:
        swept.plot(plot)


@app.command()
def profile(
    target: Target = None,
    imports: Imports = None,
    batch: Batch = 1,
    length: Length = 128,
    dtype: Precision = Dtype.float32,
    scaffold: Annotated[
        Path | None, Option(metavar="DIR", help="Write an unfused region there, as an op.")
    ] = None,
    region: Annotated[int, Option(min=1, help="With --scaffold: the region's number.")] = 1,
    seconds: Annotated[float, Option(min=0, help="How long to profile for.")] = 2.0,
    train: Train = False,
    option: Options = None,
    as_json: AsJson = False,
) -> None:
    """Show where a compiled model's time goes, and which regions are left to fuse."""
    options = compile_options(option)
    if scaffold and scaffold.exists() and not scaffold.is_dir():
        raise typer.BadParameter(f"{scaffold} is no folder.", param_hint="--scaffold")
    with users_code(imports):
        import mylib
        from mylib.registry.text import printable
        from mylib.tools.models import workloads

        work = workloads.load(target, batch, length, dtype.torch(), train)
        given = work.model, work.args, work.kwargs
        result = mylib.profile(*given, options=options, seconds=seconds, train=train)
    show(result, as_json)
    if scaffold:
        files = result.scaffold(scaffold, region)
        typer.echo(printable(f"Wrote {files[0]} and {files[1]}."), err=True)


@app.command()
def doctor(as_json: AsJson = False) -> None:
    """Show the versions, the compiler, the processor and the cache."""
    with users_code(None):
        from mylib.tools.host.doctor import examine

        findings = examine()
    show(findings, as_json)
    raise typer.Exit(1 if findings.problems else 0)


@app.command()
def build(
    ops: Ops = None, imports: Imports = None, jobs: Jobs = _CORES, as_json: AsJson = False
) -> None:
    """Build the C++ kernels now, as for a container image."""
    with users_code(imports):
        from mylib.tools.host import prebuild

        built = prebuild.build(find_ops(ops), jobs)
    show(built, as_json)


@app.command()
def serve(
    port: Annotated[int, Option(min=0, max=65535, help="With 0, any free port.")] = 8000,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    imports: Imports = None,
) -> None:
    """Serve the ops and the verdicts, read-only."""
    with users_code(imports):
        require_packages("serve", "fastapi", "uvicorn")
        from mylib.tools.sharing import service

    service.serve(host, port)


def _numbers(option: str, text: str, form: str, example: str) -> list[int]:
    if not re.fullmatch(form, text.replace(" ", "")):
        raise typer.BadParameter(f"{text!r} is not of the form {example}.", param_hint=option)
    return list(map(int, re.findall(r"\d+", text)))

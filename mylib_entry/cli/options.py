"""Arguments that several commands share, and what the commands do with them."""

from __future__ import annotations

import contextlib
import enum
import json
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from pydantic import BaseModel

    from mylib.registry.declare.op import FusedOp


class Dtype(str, enum.Enum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"

    def torch(self) -> Any:
        import torch

        return getattr(torch, self.value)


Target = Annotated[
    str | None,
    typer.Argument(
        help="A Hugging Face model name, a .gguf file, or file.py:function that returns a model "
        "and its inputs. "
        "Without it, a built-in transformer.",
        show_default=False,
    ),
]
Ops = Annotated[list[str] | None, typer.Argument(help="By default, every op.", show_default=False)]
Imports = Annotated[
    list[str] | None, typer.Option("--import", help="A module or file that declares ops.")
]
Batch = Annotated[int, typer.Option(min=1, help="For a Hugging Face model: the batch size.")]
Length = Annotated[int, typer.Option(min=1, help="For a Hugging Face model: tokens per row.")]
Precision = Annotated[Dtype, typer.Option(help="For a Hugging Face model or an op: its dtype.")]
Train = Annotated[bool, typer.Option("--train", help="Use training mode, with a backward pass.")]
Options = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY=VALUE", help="An option of torch.compile. VALUE is JSON, or text."),
]
Jobs = Annotated[int, typer.Option(min=1, help="How many compilers run at once.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON in place of a table.")]


@contextlib.contextmanager
def users_code(imports: list[str] | None) -> Iterator[None]:
    """Loads the plugins and `imports`. What they and a model print is not our data."""
    with contextlib.redirect_stdout(sys.stderr):
        from mylib.registry.declare import plugins
        from mylib.tools.models import workloads

        plugins.load()
        for source in imports or ():
            workloads.import_source(source)
        yield


def find_ops(names: list[str] | None) -> list[FusedOp]:
    """Each is followed by its overloads."""
    from mylib.registry.declare import catalog

    try:
        found = [op for name in names or () for op in catalog.with_overloads(name)]
        return list(dict.fromkeys(found)) or catalog.ops()
    except ValueError as problem:
        raise typer.BadParameter(str(problem)) from None


def has_users_ops() -> bool:
    from mylib.registry.declare import catalog

    return any(op.spec.namespace != catalog.BUILT_IN for op in catalog.ops())


def compile_options(pairs: list[str] | None) -> dict[str, Any] | None:
    """A list of ops may be written with commas, and grows if its key comes again."""
    options: dict[str, Any] = {}
    for pair in pairs or ():
        key, equals, text = pair.partition("=")
        if not key or not equals:
            raise typer.BadParameter(
                f"{pair!r} is not of the form KEY=VALUE.", param_hint="--option"
            )
        try:
            value = json.loads(text.lower() if text in ("True", "False") else text)
        except ValueError:
            value = text
        if key in ("mylib.disable", "mylib.only"):
            names = value if isinstance(value, list) else str(value).split(",")
            value = [*options.get(key, ()), *filter(None, names)]
        options[key] = value
    return options or None


def require_packages(extra: str, *packages: str) -> None:
    from mylib.tools.errors import BadInput

    if missing := " ".join(name for name in packages if find_spec(name) is None):
        raise BadInput(f"This needs the extra `{extra}`: pip install {missing}")


def writable(file: Path | None) -> Path | None:
    """Known before the work that would fill the file."""
    if file is not None and not file.parent.is_dir():
        raise typer.BadParameter(f"there is no folder {file.parent}.")
    return file


def show(data: BaseModel, as_json: bool) -> None:
    print(data.model_dump_json(indent=2) if as_json else data)

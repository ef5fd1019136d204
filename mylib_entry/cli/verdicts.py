"""`mylib verdicts` and its commands."""

from pathlib import Path
from typing import Annotated

import typer

from mylib_entry.cli.options import AsJson, show, users_code, writable

app = typer.Typer()


@app.callback(invoke_without_command=True)
def by_default(context: typer.Context, as_json: AsJson = False) -> None:
    """List, export, import or clear what was measured."""
    if context.invoked_subcommand is None:
        list_verdicts(as_json)


@app.command("list")
def list_verdicts(as_json: AsJson = False) -> None:
    """List every verdict in the cache."""
    with users_code(None):
        from mylib.tools.sharing import bundles
    show(bundles.export(), as_json)


@app.command()
def export(
    file: Annotated[
        Path | None, typer.Argument(help="By default, standard output.", callback=writable)
    ] = None,
) -> None:
    """Write every verdict in the cache as one JSON file."""
    with users_code(None):
        from mylib.tools.sharing import bundles
    text = bundles.export().model_dump_json(indent=1)
    if file is None:
        print(text)
    else:
        file.write_text(text + "\n", "utf-8")


@app.command("import")
def import_verdicts(
    source: Annotated[str, typer.Argument(metavar="FILE_OR_URL")], as_json: AsJson = False
) -> None:
    """Add exported verdicts to the cache."""
    with users_code(None):
        from mylib.tools.sharing import bundles
    show(bundles.import_from(source), as_json)


@app.command()
def clear() -> None:
    """Delete every verdict, so that the next compile measures again."""
    from mylib.compile_backend.select import verdicts

    verdicts.clear()

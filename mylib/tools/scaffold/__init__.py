"""Writing nodes of a compiled graph as an op: its declaration, and a C++ kernel to start from."""

from pathlib import Path

from torch import fx

from mylib.tools.errors import BadInput
from mylib.tools.scaffold import cpp, python
from mylib.tools.scaffold.outline import outline_of


def write_op(folder: Path, nodes: list[fx.Node], origin: str) -> list[Path]:
    """`origin` tells a reader where the nodes came from. Nothing is overwritten."""
    outline = outline_of(nodes)
    texts = {
        folder / f"{outline.name}.py": python.source(outline, origin),
        folder / f"{outline.name}.cpp": cpp.source(outline),
    }
    for file in texts:
        if file.exists() or file.is_symlink():
            raise BadInput(f"{file} exists, and is left as it is. Name another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    for file, text in texts.items():
        with file.open("x", encoding="utf-8") as stream:
            stream.write(text)
    return list(texts)

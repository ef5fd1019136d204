"""Plain text for terminals."""

import difflib
from collections.abc import Iterable, Sequence


def printable(text: str) -> str:
    """One line that cannot steer a terminal."""
    return _escaped(" ".join(text.split()))


def printable_lines(text: str, indent: str = "") -> str:
    """As `printable`, for a compiler's message, in which lines and columns have a meaning.

    With an `indent` for the lines after the first, none of them can pass for one of ours.
    """
    lines = text.strip().replace("\r\n", "\n").expandtabs().split("\n")
    return f"\n{indent}".join(map(_escaped, lines))


def _escaped(line: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in line)


def unknown(what: str, name: str, valid: Iterable[str]) -> str:
    """The message for a name that does not exist."""
    valid = list(valid)
    nearest = difflib.get_close_matches(name, valid, n=1, cutoff=0)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return f"Unknown {what} {name!r}.{hint} Valid names: {', '.join(valid)}."


def without_empty_columns(rows: Sequence[Sequence[str]]) -> list[tuple[str, ...]]:
    """The first row is the header."""
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    return list(zip(*columns, strict=True))


def table(rows: Sequence[Sequence[str]]) -> str:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)

"""HTML and SVG in which text stays text: only what `element` made is taken as markup."""

import re
from collections.abc import Iterable, Sequence
from html import escape

from mylib.registry.text import printable

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; margin: 2em; color: #1f2328 }
table { border-collapse: collapse; margin: 1em 0 }
th, td { text-align: left; vertical-align: top; padding: .25em 1.2em .25em 0 }
tr { border-bottom: 1px solid #d1d9e0 }
h3 { margin: 2em 0 .3em }
p { max-width: 60em }
figure { margin: 2em 0; overflow-x: auto }
"""


class Markup(str):
    """Text that is markup already."""


def element(tag: str, *children: object, **attributes: object) -> Markup:
    """An underscore in an attribute's name stands for a hyphen."""
    opening = "".join(f' {k.replace("_", "-")}="{_text(v)}"' for k, v in attributes.items())
    inside = "".join(child if isinstance(child, Markup) else _text(child) for child in children)
    return Markup(f"<{tag}{opening}>{inside}</{tag}>")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Markup:
    lines = [[element("th", x) for x in header], *([element("td", x) for x in row] for row in rows)]
    return element("table", *(element("tr", *cells) for cells in lines))


def page(title: str, *body: Markup) -> Markup:
    """It runs no script and loads nothing."""
    policy = "default-src 'none'; style-src 'unsafe-inline'"
    metadata = Markup(
        f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{policy}">'
    )
    head = element("head", metadata, element("title", title), element("style", Markup(_STYLE)))
    document = element("html", head, element("body", element("h1", title), *body), lang="en")
    return Markup(f"<!doctype html>{document}")


def _text(value: object) -> str:
    return escape(" ".join(map(printable, re.split(r"\s", str(value)))))

"""`mylib serve`: the catalogue and the verdicts over HTTP. It only reads, and holds no code."""

from __future__ import annotations

import ipaddress
import socket
import sys
from collections.abc import Awaitable, Callable
from urllib.parse import urlsplit

import uvicorn
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import HTMLResponse, PlainTextResponse

from mylib.registry.declare import catalog
from mylib.tools import markup
from mylib.tools.errors import BadInput
from mylib.tools.markup import Markup, element
from mylib.tools.sharing import bundles, catalogue
from mylib.tools.sharing.bundles import Bundle
from mylib.tools.sharing.catalogue import Catalogue, OpEntry


def application() -> FastAPI:
    # FastAPI's own documentation pages would load scripts from elsewhere.
    app = FastAPI(title="mylib", version="1", docs_url=None, redoc_url=None)
    ops = catalogue.current()
    by_name = {op.name: op for op in ops.ops}

    @app.get("/ops")
    def all_ops() -> Catalogue:
        return ops

    @app.get("/ops/{name}", responses={404: {"description": "There is no such op."}})
    def one_op(name: str) -> OpEntry:
        """A bare name means a built-in op."""
        try:
            return by_name[catalog.find(name).name]
        except ValueError as problem:
            raise HTTPException(404, str(problem)) from None

    @app.get("/verdicts")
    def verdicts() -> Bundle:
        """As `mylib verdicts import` takes them."""
        return bundles.export()

    @app.get("/", response_class=HTMLResponse, include_in_schema=False)
    def index() -> str:
        return _page(ops, bundles.export())

    return app


def serve(host: str, port: int) -> None:
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        listener = socket.create_server((host, port), family=family)
    except (OSError, UnicodeError) as problem:
        raise BadInput(f"Cannot listen on {host}, port {port}: {problem}.") from None
    app = application()
    address, port = listener.getsockname()[:2]
    if _is_loopback(address):
        _require_local_host(app, host)
    shown = f"[{address}]" if ":" in address else address
    print(f"Serving on http://{shown}:{port}", file=sys.stderr, flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


def _require_local_host(app: FastAPI, own_name: str) -> None:
    """Otherwise a web page could read the answers, by pointing its own name at loopback.

    In older releases, Starlette's `TrustedHostMiddleware` cuts an IPv6 address at its first colon.
    """

    @app.middleware("http")
    async def _(request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
        try:
            name = urlsplit(f"//{request.headers.get('host', '')}").hostname or ""
        except ValueError:
            name = ""
        if name in ("localhost", own_name.lower()) or _is_loopback(name):
            return await answer(request)
        return PlainTextResponse("Invalid host header", 400)


def _is_loopback(text: str) -> bool:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return False
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _page(ops: Catalogue, bundle: Bundle) -> Markup:
    files = ("ops", "verdicts", "openapi.json")
    links = [x for name in files for x in (Markup(" "), element("a", f"/{name}", href=name))]
    names = [(element("a", op.name, href=f"#{op.name}"), _prose(op.summary)) for op in ops.ops]
    return markup.page(
        "mylib",
        element("p", "As JSON:", *links),
        markup.table(("op", "computes"), names),
        element("h2", f"Verdicts ({len(bundle.verdicts)})"),
        markup.table(bundles.COLUMNS, bundle.rows()),
        element("h2", "Ops"),
        *map(_section, ops.ops),
    )


def _section(op: OpEntry) -> Markup:
    return element(
        "section",
        element("h3", op.name, id=op.name),
        element("p", element("code", op.signature)),
        *(element("p", _prose(text)) for text in (*op.doc.split("\n\n"), op.facts)),
        markup.table(catalogue.KERNEL_COLUMNS, (kernel.row() for kernel in op.kernels)),
    )


def _prose(text: str) -> Markup:
    """What a docstring has in backquotes becomes code."""
    pieces = enumerate(text.split("`"))
    return element("span", *(element("code", piece) if i % 2 else piece for i, piece in pieces))

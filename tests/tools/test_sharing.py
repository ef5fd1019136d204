"""Exporting and importing verdicts, and the service."""

import asyncio
import contextlib
import http.server
import json
import os
import socket
import subprocess
import sys
import threading
import tracemalloc
import urllib.error
import urllib.request

import pytest

from mylib.compile_backend.select import verdicts
from mylib.registry.host import cache
from mylib.tools.errors import BadInput
from mylib.tools.sharing import bundles
from tests.compile_backend.select.test_selection import AUTO, args, layers
from tests.helpers import fused, python
from tests.tools.test_commands import OPS

FORMAT_1 = {
    "format": 1,
    "verdicts": [
        {
            "format": 1,
            "key": "../k",
            "op": "mylib::linear",
            "kernel": "cpp",
            "site": "<script>\x1b[2J",
            "machine": ["another"],
            "correct": True,
            "kernel_seconds": 0.001,
            "inductor_seconds": 0.002,
        }
    ],
}


def changed(**fields):
    good = FORMAT_1["verdicts"][0]
    return json.dumps({"format": 1, "verdicts": [good, good | fields]}).encode()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_format_1_opens_however_it_was_saved(command, tmp_path, verdict_folder, encoding):
    text = json.dumps(FORMAT_1, indent="\t").replace("\n", "\r\n")
    (tmp_path / "in.json").write_bytes(text.encode(encoding))
    for added in (1, 0):
        counts = json.loads(command("verdicts", "import", "in.json", "--json")[1])
        assert (counts["added"], counts["kept"], counts["for_other_machines"]) == (
            added,
            1 - added,
            1,
        )
    assert json.loads(command("verdicts", "export")[1]) == FORMAT_1
    assert "<script>\\x1b[2J" in command("verdicts")[1]
    command("verdicts", "clear")
    assert not verdicts.stored()


BAD_FILES = {
    "not valid JSON": b'{"format": 1, "verdicts": [',
    "recursion": b"[" * 100_000,
    "JSON object": b"[]",
    "newer format 2": b'{"format": 2, "other": 1}',
    "format: Field required": b'{"verdicts": []}',
    "verdicts.1.kernel_seconds": changed(kernel_seconds=float("nan")),
    "verdicts.1.format": changed(format=2),
    "verdict 1 is over": changed(site="x" * 70_000),
    "verdicts.1.site": changed(site="\ud800"),
    "larger than 16 MiB": b" " * (bundles.LARGEST + 1),
}


@pytest.mark.parametrize("words", BAD_FILES)
def test_a_bad_file_is_refused_and_changes_nothing(command, tmp_path, verdict_folder, words):
    (tmp_path / "in.json").write_bytes(BAD_FILES[words])
    assert words in command("verdicts", "import", "in.json")[0]
    assert not verdict_folder.exists()


@pytest.mark.parametrize("source", ["missing.json", ".", "file:///in.json", "http://["])
def test_a_bad_source(command, source):
    assert "Cannot read" in command("verdicts", "import", source)[0]


@pytest.mark.parametrize("field", ["machine", "site", "format", "kernel_seconds"])
@pytest.mark.parametrize("item", [0, [[[[[]]]]]])
def test_a_long_list_is_refused_in_little_memory(tmp_path, verdict_folder, field, item):
    (tmp_path / "in.json").write_bytes(changed(**{field: [item] * 250_000}))
    tracemalloc.start()
    try:
        with pytest.raises(BadInput, match=rf"verdicts\.1\.{field}|brackets"):
            bundles.import_from(str(tmp_path / "in.json"))
        assert tracemalloc.get_traced_memory()[1] < bundles.LARGEST
    finally:
        tracemalloc.stop()


class Detours(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        with contextlib.suppress(OSError):
            getattr(self, self.path[1:])()

    def file(self):
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + json.dumps(FORMAT_1).encode())

    def long(self):
        self.wfile.write(b"HTTP/1.0 302 Found\r\nLocation: /file\r\n\r\n")
        for _ in range(8):
            self.wfile.write(bytes(bundles.LARGEST))
        self.server.sent_all = True

    def slow(self):
        self.wfile.write(b"HTTP/1.0 302 Found\r\nLocation: /file\r\nPadding: ")
        for _ in range(1000):
            if self.server.over.wait(0.02):
                return
            self.wfile.write(b"x")
        self.server.sent_all = True

    def loop(self):
        self.wfile.write(b"HTTP/1.0 302 Found\r\nLocation: /loop\r\n\r\n")

    def ftp(self):
        place = b"ftp://127.0.0.1:%d/" % self.server.server_port
        self.wfile.write(b"HTTP/1.0 302 Found\r\nLocation: %s\r\n\r\n" % place)


@pytest.fixture
def detours(monkeypatch, verdict_folder):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Detours) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.sent_all, server.over = False, threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.over.set()
        server.shutdown()


def test_a_redirects_body_is_not_read(command, detours):
    assert "Added 1" in command("verdicts", "import", f"{detours.url}/long")[1]
    assert not detours.sent_all


def test_the_deadline_covers_redirects_and_headers(command, detours, monkeypatch):
    monkeypatch.setattr(bundles, "_SECONDS", 0.3)
    assert "did not arrive" in command("verdicts", "import", f"{detours.url}/slow")[0]
    assert not detours.sent_all


@pytest.mark.parametrize(("path", "words"), [("loop", "loop. The last"), ("ftp", "neither http")])
def test_a_bad_redirect(command, detours, path, words):
    assert words in command("verdicts", "import", f"{detours.url}/{path}")[0]


def test_a_verdict_applies_only_to_its_machine(verdict_folder):
    fused(layers, *args(), options=AUTO)
    (own,) = verdicts.stored()
    verdicts.clear()
    verdicts.store(own.model_copy(update={"machine": ("another",), "correct": False}))
    assert "wrong result" not in str(fused(layers, *args(), options=AUTO))
    assert len(verdicts.stored()) == 2


@contextlib.contextmanager
def service(folder, *words):
    command = [sys.executable, "-m", "mylib_entry", "serve", "--port", "0", *words]
    environment = os.environ | {"MYLIB_CACHE_DIR": str(folder)}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield next(line for line in process.stderr if "Serving on" in line).split()[-1]
        finally:
            process.terminate()


def get(url, **request):
    try:
        with urllib.request.urlopen(urllib.request.Request(url, **request), timeout=60) as answer:
            return answer.status, answer.read().decode()
    except urllib.error.HTTPError as answer:
        return answer.code, answer.read().decode()


def test_one_machine_tunes_for_another(command, tmp_path, verdict_folder, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    fused(layers, *args(), options=AUTO)
    verdicts.store(verdicts.Verdict(**FORMAT_1["verdicts"][0]))
    (tmp_path / "mine.py").write_text(OPS)
    second = tmp_path / "second"
    second.mkdir()
    (second / "builds").symlink_to(cache.folder("builds"))

    with service(tmp_path, "--import", "mine.py") as url:
        assert url.startswith("http://127.0.0.1:")
        assert json.loads(get(f"{url}/ops")[1])["ops"][0]["name"] == "demo::wave"
        assert get(f"{url}/ops/linear") == get(f"{url}/ops/mylib::linear")
        assert get(f"{url}/ops/lineer")[0] == 404
        paths = json.loads(get(f"{url}/openapi.json")[1])["paths"]
        assert [*paths] == ["/ops", "/ops/{name}", "/verdicts"]
        assert get(f"{url}/verdicts", data=b"{}")[0] == 405
        assert get(f"{url}/ops", headers={"Host": "other.example"})[0] == 400
        page = get(url)[1]
        assert "&lt;script&gt;" in page and "&lt;b&gt;" in page
        assert "<script" not in page and "<b>" not in page
        monkeypatch.setattr(verdicts, "_folder", lambda: second / "verdicts")
        assert "Added 2" in command("verdicts", "import", f"{url}/verdicts")[1]
        assert "404" in command("verdicts", "import", f"{url}/nothing")[0]

    code = """
        import torch, mylib
        from mylib.compile_backend.select import timing
        timing.Trial.measure = None
        layers = lambda x, w: ((x @ w.T).sin() @ w.T).sin()
        args = torch.randn(20, 256), torch.randn(256, 256)
        print(mylib.explain(layers, args, options={"mylib.strict": True}))
    """
    assert "ms, the library calls" in python(code, MYLIB_CACHE_DIR=second).stdout


def test_a_port_in_use(command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Cannot listen" in command("serve", "--port", taken.getsockname()[1])[0]


@pytest.mark.parametrize("host", ["::1", "0:0:0:0:0:0:0:1", "localhost", "127.0.0.2"])
@pytest.mark.core
def test_every_loopback_address_checks_the_host_header(host, monkeypatch):
    import uvicorn

    from mylib.tools.errors import BadInput
    from mylib.tools.sharing.service import serve

    async def status(app, name):
        async def send(message):
            sent.append(message)

        sent, headers = [], [(b"host", name.encode())]
        scope = {"type": "http", "method": "GET", "path": "/ops/glu", "query_string": b""}
        await app(scope | {"headers": headers}, asyncio.Event().wait, send)
        return sent[0]["status"]

    def run(server, listeners):
        listeners[0].close()
        found.update({name: asyncio.run(status(server.config.app, name)) for name in expected})

    found, expected = {}, dict.fromkeys(["[::1]:80", "localhost", "127.0.0.2:80"], 200)
    expected |= dict.fromkeys(["other.example", "localhost.example:80", "[::2]", "["], 400)
    monkeypatch.setattr(uvicorn.Server, "run", run)
    try:
        serve(host, 0)
    except BadInput:
        pytest.skip("this machine lacks that address")
    assert found == expected

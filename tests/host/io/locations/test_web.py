"""Web servers that are slow, busy, behind a proxy or guarded by a token. Each runs on this machine."""

import contextlib
import functools
import http.server
import threading
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

import optihost
from optihost import InputError
from optihost.api import demo_model
from optihost.cli import cli
from optihost.io import locations
from optihost.io.locations import urls, web

aiohttp = pytest.importorskip("aiohttp")
CONTENT = b"0123456789"


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Start a server of `tmp_path`. Its `answer` may deal with a request itself, and then returns True."""
    (tmp_path / "file.pb").write_bytes(CONTENT)
    monkeypatch.setattr(web, "_PAUSES", (0, 0))
    for name in ("http_proxy", "HTTP_PROXY", "no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)

    def start(answer):
        class Handler(http.server.SimpleHTTPRequestHandler):
            def log_message(self, *_):
                pass

            def do_GET(self):
                if not answer(self):
                    super().do_GET()

        handler = functools.partial(Handler, directory=tmp_path)
        server = stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        stack.callback(server.shutdown)
        return f"http://127.0.0.1:{server.server_port}"

    with contextlib.ExitStack() as stack:
        yield start


def fetched(url):
    with locations.localize(url) as path:
        return Path(path).read_bytes()


def send(request, content, pause=0.0):
    request.send_response(200)
    request.send_header("Content-Length", str(len(CONTENT)))
    request.end_headers()
    with contextlib.suppress(OSError):
        for byte in content:
            request.wfile.write(bytes([byte]))
            time.sleep(pause)
    return True


def test_only_silence_ends_a_download(serve, monkeypatch):
    monkeypatch.setattr(aiohttp.client, "DEFAULT_TIMEOUT", aiohttp.ClientTimeout(total=0.1))
    monkeypatch.setattr(urls, "_SILENT_SECONDS", 60)  # other settings make another session
    assert fetched(f"{serve(lambda request: send(request, CONTENT, 0.03))}/file.pb") == CONTENT
    monkeypatch.setattr(urls, "_SILENT_SECONDS", 0.05)
    over = threading.Event()
    with pytest.raises(InputError, match="cannot read"):
        fetched(f"{serve(lambda request: over.wait(30))}/file.pb")
    over.set()


@pytest.mark.parametrize("trouble", [lambda request: request.send_error(503) or True, lambda each: send(each, b"01")])
def test_a_busy_server_or_a_broken_connection_is_tried_again(serve, trouble):
    turns = iter([True, True, False])
    assert fetched(f"{serve(lambda request: next(turns) and trouble(request))}/file.pb") == CONTENT
    with pytest.raises(InputError, match="cannot read"):
        fetched(f"{serve(trouble)}/file.pb")


def test_the_proxy_is_used_unless_the_host_is_exempt(serve, monkeypatch):
    blocked = serve(lambda request: request.send_error(502) or True)
    monkeypatch.setenv(
        "http_proxy", serve(lambda request: setattr(request, "path", request.path.removeprefix(blocked)))
    )
    assert fetched(f"{blocked}/file.pb") == CONTENT
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with pytest.raises(InputError, match="502"):
        fetched(f"{blocked}/file.pb")


def test_a_listing_is_asked_for_with_the_token_which_stays_out_of_the_report(serve, tmp_path):
    optihost.optimize(demo_model(), passes=[]).save(tmp_path / "my models/7/saved_model.pb")
    address = serve(lambda request: not request.path.endswith("?token=secret") and (request.send_error(403) or True))
    report = optihost.optimize(f"{address}/my%20models?token=secret", passes=[]).report
    assert f"The model is 7 in {address}/my%20models." in report.notes and "secret" not in report.to_json()


@pytest.mark.parametrize("name", ["missing.pb", "file.pb", "busy.pb"])
def test_no_error_shows_a_password_or_a_token(serve, tmp_path, name):
    address = serve(lambda request: "busy" in request.path and (request.send_error(503) or True))
    url = f"{address.replace('//', '//me:secret@')}/{name}?token=secret/secret&b=secret"
    with pytest.raises(InputError, match=f"{address}/{name}") as raised:
        optihost.optimize(url)
    done = CliRunner().invoke(cli, ["optimize", url, f"{address}/other.pb", "-o", str(tmp_path / "out")])
    assert name in done.output and "secret" not in done.output + str(raised.value)


def test_a_profile_does_not_hold_the_token(serve, tmp_path, monkeypatch):
    def missing():
        raise InputError("there is no TensorFlow")

    monkeypatch.setattr("optihost.runtimes.tensorflow.runtime.require", missing)
    (tmp_path / "demo.pb").write_bytes(demo_model())
    address = serve(lambda request: False)
    assert optihost.profile(f"{address}/demo.pb?token=secret").model == f"{address}/demo.pb"

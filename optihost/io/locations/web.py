"""Copying a model from a web server, which may know neither ranges nor listings. A model's files name one another."""

import contextlib
import html.parser
import re
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

from google.protobuf.message import DecodeError

from optihost.io.formats import files, protos, saved_folder, table, warmup_requests
from optihost.io.formats.saved_folder import SAVED_FILES
from optihost.io.locations import layouts, urls

_PAGE = re.compile(rb"(?i)\s*<(!doctype|html|head|body|pre|title|\?xml)")
_ABSENT = (403, 404)  # a bucket's website answers 403 for what it does not have
_BUSY = (408, 429, 500, 502, 503, 504)
_PAUSES = (0.5, 1.0, 2.0, 4.0, 8.0)  # seconds before each new try
_CHUNK = 2**20
_MAX_DEPTH = 8


def download(url: str, local: Path) -> None:
    address, mark, query = url.partition("?")
    parent, _, name = address.rstrip("/").rpartition("/")
    if parent.endswith("/"):  # the server's root
        parent, name = address.rstrip("/"), ""
    site, name = _Site(url, parent, mark + query), unquote(name)
    refusal = None
    try:
        _patiently(site.store.get_file, url, str(local), chunk_size=_CHUNK)
    except Exception as error:
        if not _is_absent(error):
            raise
        refusal = error
    else:
        if not _PAGE.match(files.head(local, 256)):
            if name in SAVED_FILES:
                site.saved_model("", local)
            elif (prefix := layouts.checkpoint_prefix(name)) != name:
                site.checkpoint(prefix, local.with_name(prefix))
            return
    page = None if refusal else local.read_bytes()
    local.unlink(missing_ok=True)
    if site.folder(f"{name}/".lstrip("/"), local):
        return
    shutil.rmtree(local, ignore_errors=True)
    if site.checkpoint(name, local):
        return
    if page is None:
        raise refusal or FileNotFoundError(url)
    local.write_bytes(page)  # the reader says what it is


def _patiently(request: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Ask again while the server is busy or the connection breaks off."""
    import aiohttp

    for pause in _PAUSES:
        try:
            return request(*arguments, **keywords)
        except aiohttp.ClientConnectorError:
            raise  # a wrong address or certificate does not get better
        except (aiohttp.ClientPayloadError, aiohttp.ClientOSError, aiohttp.ServerDisconnectedError):
            pass
        except aiohttp.ClientResponseError as error:
            if error.status not in _BUSY:
                raise
        time.sleep(pause)
    return request(*arguments, **keywords)


def _is_absent(error: Exception) -> bool:
    return isinstance(error, FileNotFoundError) or getattr(error, "status", None) in _ABSENT


class _Links(html.parser.HTMLParser):
    def __init__(self, page: str) -> None:
        super().__init__()
        self.targets: list[str] = []
        self.feed(page)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.targets += [value for name, value in attrs if (tag, name) == ("a", "href") and value]


class _Site:
    """The files around a URL, by plain relative names."""

    def __init__(self, url: str, base: str, query: str) -> None:
        self.url, self.base, self.query = url, base, query
        self.store = urls.connect(url)[0]

    def get(self, name: str, local: Path, *, may_be_page: bool = False) -> bool:
        """False if the server does not have it. Some say so with a page."""
        if local.is_file():
            return True
        local.parent.mkdir(parents=True, exist_ok=True)
        try:
            _patiently(self.store.get_file, f"{self.base}/{quote(name)}{self.query}", str(local), chunk_size=_CHUNK)
        except Exception as error:
            if not _is_absent(error):
                raise
            return False
        if not may_be_page and _PAGE.match(files.head(local, 256)):
            local.unlink()
        return local.exists()

    def links(self, folder: str) -> list[str]:
        """What a folder's page links to, if it has one. A folder's name ends in a slash."""
        address = f"{self.base}/{quote(folder)}"
        try:
            page = _patiently(self.store.cat_file, address + self.query)
        except Exception as error:
            if not _is_absent(error):
                raise
            return []
        own = unquote(urlsplit(address).path)
        paths = (
            unquote(urlsplit(urljoin(address, each)).path) for each in _Links(page.decode(errors="ignore")).targets
        )
        names = {path.removeprefix(own) for path in paths if path.startswith(own)}
        return sorted(name for name in names if re.fullmatch(r"[^/]+/?", name) and name.strip("./"))

    def folder(self, folder: str, local: Path, *, is_version: bool = False) -> bool:
        for name in SAVED_FILES:
            if self.get(folder + name, local / name):
                self.saved_model(folder, local / name)
                return True
        if is_version:
            return False
        if self.get(folder + layouts.STATE_FILE, local / layouts.STATE_FILE):
            latest = layouts.latest_name(local)
            return latest is not None and self.checkpoint(folder + latest, local / urls.inside(latest, self.url))
        version = layouts.newest(name[:-1] for name in self.links(folder) if name.endswith("/"))
        return version is not None and self.folder(f"{folder}{version}/", local / version, is_version=True)

    def saved_model(self, folder: str, file: Path) -> None:
        self.checkpoint(f"{folder}variables/variables", file.parent / "variables/variables")
        self.get(f"{folder}keras_metadata.pb", file.with_name("keras_metadata.pb"))
        names = saved_folder.asset_names(files.read(file))
        self.get(folder + warmup_requests.FILE, file.parent / warmup_requests.FILE)
        pending = [f"{name}/" for name in saved_folder.FOLDERS]
        for inner in pending:
            for name in (inner + each for each in self.links(folder + inner)):
                if not name.endswith("/"):
                    names.add(name)
                elif name.count("/") < _MAX_DEPTH:
                    pending.append(name)
        for name in sorted(names):
            self.get(folder + name, file.parent / urls.inside(name, self.url), may_be_page=True)
        with contextlib.suppress(OSError):
            file.with_name("assets.extra").rmdir()

    def checkpoint(self, prefix: str, local: Path) -> bool:
        if not self.get(f"{prefix}.index", Path(f"{local}.index")):
            return False
        self.get(f"{prefix}.meta", Path(f"{local}.meta"))
        with contextlib.suppress(DecodeError):  # the reader names what is wrong or missing
            header = table.read(files.read(Path(f"{local}.index"))).get(b"", b"")
            count = protos.message_class("BundleHeaderProto").FromString(bytes(header)).num_shards
            for suffix in (f".data-{shard:05}-of-{count:05}" for shard in range(count)):
                if not self.get(prefix + suffix, Path(f"{local}{suffix}"), may_be_page=True):
                    break
        return True

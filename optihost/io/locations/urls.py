"""Reaching a store, such as s3:// or https://, through fsspec."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any
from urllib.parse import unquote

from optihost.errors import InputError, OptihostError

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+._-]*::)*[A-Za-z][A-Za-z0-9+._-]+://")
_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}
_WEB = ("http", "https")
_SILENT_SECONDS = 120


def is_url(location: Any) -> bool:
    return isinstance(location, str) and _URL.match(location) is not None


def is_web(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def name_of(location: str) -> str:
    """The last part of a path or a URL."""
    if not is_url(location):
        return Path(os.path.abspath(location)).name
    inner = next(part for part in location.split("::") if "://" in part)
    inner = unquote(inner.partition("?")[0]) if is_web(inner) else inner
    return PurePosixPath(inner.partition("://")[2]).name


def connect(url: str) -> tuple[Any, str]:
    """The fsspec file system, and the path in it."""
    scheme = url.rpartition("::")[2].partition("://")[0]
    packages = " ".join(filter(None, ("'optihost[storage]'", _PACKAGES.get(scheme))))
    try:
        import fsspec

        store, path = fsspec.core.url_to_fs(url, **({scheme: _web_settings(scheme)} if scheme in _WEB else {}))
    except ImportError as error:
        raise InputError(f"{url} needs a package that is missing ({error}). Run: pip install {packages}") from None
    store.invalidate_cache()
    return store, path.rstrip("/")


def _web_settings(scheme: str) -> dict[str, Any]:
    """By default aiohttp ignores `http_proxy`, and ends a download after five minutes even if it makes progress."""
    import aiohttp
    import fsspec

    timeout = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=_SILENT_SECONDS)
    configured = fsspec.config.conf.get(scheme, {}).get("client_kwargs", {})
    return {"client_kwargs": {"trust_env": True, "timeout": timeout} | configured}


@contextlib.contextmanager
def failures(verb: str, url: str) -> Iterator[None]:
    """Each store's client has exceptions of its own, with no common base."""
    try:
        yield
    except (OptihostError, MemoryError):
        raise
    except FileNotFoundError as error:
        raise InputError(f"{url}: no such file" if verb == "read" else f"cannot write {url}: {error}") from None
    except Exception as error:
        raise InputError(f"cannot {verb} {url}: {str(error) or type(error).__name__}") from None


def inside(name: str, holder: str) -> Path:
    """A name from a store or an archive as a relative path. Such a name may hold anything, ".." included."""
    windows = PureWindowsPath(name)
    if windows.anchor or ".." in windows.parts or not windows.parts or "\0" in name:
        raise InputError(f"{holder} holds the name {name!r}, which leaves its folder")
    return Path(name)


def contents(store: Any, folder: str) -> list[str]:
    """The files under a folder, by relative name. Consoles mark a folder with an empty object, which is not one."""
    names = [name for name in store.find(folder) if name.startswith(f"{folder}/")]
    return [name[len(folder) + 1 :] for name in names if not name.endswith(("/", "_$folder$"))]

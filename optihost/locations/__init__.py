"""Models at fsspec URLs, such as s3:// and gs://. They are read into, and written from, a temporary local folder."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from optihost.errors import InputError, OptihostError

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+._-]*::)*[A-Za-z][A-Za-z0-9+._-]+://")
_BLOCK = 16 * 2**20
_HEAD = 2**16
_SAVED_FILES = ("saved_model.pb", "saved_model.pbtxt")
_CHECKPOINT_PARTS = r"(\.index|\.data-\d+-of-\d+)"
_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}


def is_url(location: Any) -> bool:
    return isinstance(location, str) and _URL.match(location) is not None


def name_of(location: str) -> str:
    """The last part of a path or a URL."""
    if not is_url(location):
        return Path(os.path.abspath(location)).name
    inner = next(part for part in location.split("::") if "://" in part)
    inner = inner.partition("?")[0] if inner.startswith("http") else inner
    return PurePosixPath(inner.partition("://")[2]).name


@contextlib.contextmanager
def localize(source: Any) -> Iterator[Any]:
    """The path of a local copy of the file or folder at a URL, for the length of the block. Anything else is as given.

    A saved_model.pb brings its folder with it, and a .meta file or a checkpoint's prefix brings the checkpoint.
    """
    if not is_url(source):
        yield source
        return
    with tempfile.TemporaryDirectory(prefix="optihost-", ignore_cleanup_errors=True) as folder:
        local = Path(folder) / _inside(name_of(source) or "model", source)
        with _failures("read", source):
            _download(*_connect(source), local, source)
        try:
            yield str(local)
        except InputError as error:
            if folder not in str(error):
                raise
            message = str(error).replace(str(local), source.rstrip("/"))
            raise InputError(message.replace(folder, source.rpartition("/")[0])) from None


@contextlib.contextmanager
def fetch_model(source: Any, options: Any = None) -> Iterator[Any]:
    """A model as a local path that the readers take, for the length of the block."""
    with localize(source) as local:
        yield local


@contextlib.contextmanager
def fetch_checkpoint(source: Any) -> Iterator[Any]:
    """A checkpoint as a local path, for the length of the block."""
    with localize(source) as local:
        yield local


def publish(save: Callable[[Any], None], destination: Any) -> None:
    """Call `save` with the destination or, for a URL, with a local path whose content is then uploaded."""
    if not is_url(destination):
        save(destination)
        return
    with tempfile.TemporaryDirectory(prefix="optihost-", ignore_cleanup_errors=True) as temporary:
        local = Path(temporary) / "out" / _inside(name_of(destination) or "model", destination)
        local.parent.mkdir()
        save(str(local))
        with _failures("write", destination):
            store, path = _connect(destination)
            if local.name in _SAVED_FILES and _is_saved_model(_head(local)):
                local, path = local.parent, path.rpartition("/")[0]
            old = _replaceable(store, path, destination, may_be_folder=local.is_dir())
            if not local.is_dir():
                new = {path: local}
            elif not old and store.isfile(path):
                raise InputError(f"cannot write the folder {destination}: it is a file")
            else:
                new = {f"{path}/{f.relative_to(local).as_posix()}": f for f in sorted(local.rglob("*")) if f.is_file()}
            _upload(store, new, old, path)


def check_destination(destination: str, *, may_be_folder: bool = True) -> None:
    """Raise InputError for a destination that can be seen to be unwritable, before any work is spent on it."""
    if is_url(destination):
        with _failures("write", destination):
            _replaceable(*_connect(destination), destination, may_be_folder)
        return
    try:
        path = Path(destination)
        if path.is_dir() and not may_be_folder:
            raise InputError(f"cannot write {destination}: it is a folder")
        if path.is_dir() and any(path.iterdir()) and not any((path / name).is_file() for name in _SAVED_FILES):
            raise InputError(f"cannot write {destination}: it is a folder that is not a SavedModel")
        if path.exists() and not path.is_file() and not path.is_dir():
            return  # a pipe or a device
        with tempfile.TemporaryFile(dir=next(each for each in (*path.resolve().parents, path) if each.exists())):
            pass
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(f"cannot write {destination}: {getattr(error, 'strerror', None) or error}") from None


def _connect(url: str) -> tuple[Any, str]:
    scheme = url.rpartition("::")[2].partition("://")[0]
    packages = " ".join(filter(None, ("'optihost[storage]'", _PACKAGES.get(scheme))))
    try:
        import fsspec

        store, path = fsspec.core.url_to_fs(url)
    except ImportError as error:
        raise InputError(f"{url} needs a package that is missing ({error}). Run: pip install {packages}") from None
    store.invalidate_cache()
    return store, path.rstrip("/")


@contextlib.contextmanager
def _failures(verb: str, url: str) -> Iterator[None]:
    """Each store's client has exceptions of its own, with no common base."""
    try:
        yield
    except (OptihostError, MemoryError):
        raise
    except FileNotFoundError as error:
        raise InputError(f"{url}: no such file" if verb == "read" else f"cannot write {url}: {error}") from None
    except Exception as error:
        raise InputError(f"cannot {verb} {url}: {str(error) or type(error).__name__}") from None


def _inside(name: str, url: str) -> Path:
    """A remote name as a relative path. An object's key may hold anything, ".." included."""
    windows = PureWindowsPath(name)
    if windows.anchor or ".." in windows.parts or not windows.parts or "\0" in name:
        raise InputError(f"{url} holds the name {name!r}, which leaves its folder")
    return Path(name)


def _contents(store: Any, folder: str) -> list[str]:
    """The files under a folder. Consoles mark a folder with an empty object, which is not one."""
    return [n for n in store.find(folder) if n.startswith(f"{folder}/") and not n.endswith(("/", "_$folder$"))]


def _download(store: Any, path: str, local: Path, url: str) -> None:
    parent, _, name = path.rpartition("/")
    if name in _SAVED_FILES and store.isfile(path):
        wanted = {path: local}
        for part in ("variables", "assets", "assets.extra") if store.isdir(parent) else ():
            wanted |= {
                n: local.parent / _inside(n[len(parent) + 1 :], url) for n in _contents(store, f"{parent}/{part}")
            }
    elif store.isfile(path):
        wanted = {path: local} | (_checkpoint(store, path[:-5], local) if name.endswith(".meta") else {})
        wanted |= _checkpoint(store, path[:-6], local) if name.endswith(".index") else {}
    elif names := _contents(store, path):
        wanted = {each: local / _inside(each[len(path) + 1 :], url) for each in names}
        if not any(f"{path}/{marker}" in wanted for marker in (*_SAVED_FILES, "checkpoint")):
            raise InputError(f"{url} is a folder, but not a SavedModel: it has no saved_model.pb")
    else:
        wanted = _checkpoint(store, path, local)
    if not wanted:
        store.info(path)  # `isfile` hides why it failed, and that may be a refused login
        raise FileNotFoundError(path)
    for remote, file in wanted.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        with (
            store.open(
                remote, "rb", block_size=_BLOCK, cache_type="blockcache", cache_options={"maxblocks": 4}
            ) as reader,
            file.open("wb") as writer,
        ):
            shutil.copyfileobj(reader, writer, _BLOCK)


def _checkpoint(store: Any, prefix: str, local: Path) -> dict[str, Path]:
    if not store.isfile(f"{prefix}.index"):
        return {}
    names = store.ls(prefix.rpartition("/")[0], detail=False)
    parts = [name for name in names if re.fullmatch(re.escape(prefix) + _CHECKPOINT_PARTS, name)]
    return {name: local.with_name(name.rpartition("/")[2]) for name in parts}


def _is_saved_model(data: bytes) -> bool:
    """People also call a frozen graph saved_model.pb, in a folder of other things."""
    return data.startswith((b"\x08", b"\x12")) or b"meta_graphs" in data


def _head(file: Path) -> bytes:
    with file.open("rb") as opened:
        return opened.read(_HEAD)


def _replaceable(store: Any, path: str, url: str, may_be_folder: bool) -> list[str]:
    """The files of the SavedModel that is there now, if any. Any other folder is refused."""
    old = _contents(store, path)
    if old and not may_be_folder:
        raise InputError(f"cannot write {url}: it is a folder")
    markers = [marker for name in _SAVED_FILES if (marker := f"{path}/{name}") in old]
    if old and not any(_is_saved_model(store.cat_file(marker, start=0, end=_HEAD)) for marker in markers):
        raise InputError(f"cannot write {url}: it is a folder that is not a SavedModel")
    return old


def _upload(store: Any, new: dict[str, Path], old: list[str], path: str) -> None:
    """No store replaces a folder in one step. So all is sent aside first, and only copies within the store follow."""
    if path in new and _is_object_store(store):
        store.put_file(str(new[path]), path)  # an object appears whole or not at all
        return
    aside = f"{path if '/' in path else f'{path}/'}.{os.urandom(4).hex()}.tmp"  # beside a bucket is another bucket
    # saved_model.pb goes last: a server that watches the folder takes it as the sign of a complete model.
    names = sorted(new, key=lambda name: name.rpartition("/")[2] in _SAVED_FILES)
    staged = {name: f"{aside}.new{number}" for number, name in enumerate(names)}
    backups = {name: f"{aside}.old{number}" for number, name in enumerate(names) if name in old}
    placed: list[str] = []
    disposable = [*staged.values(), *backups.values()]
    try:
        for name in names:
            _make_parent(store, staged[name])
            store.put_file(str(new[name]), staged[name])
        for name, backup in backups.items():
            store.cp_file(name, backup)
        for name in names:
            _make_parent(store, name)
            placed += [name] if len(names) > 1 else []
            _move(store, staged[name], name)
    except BaseException as error:
        try:
            for name in reversed(placed):
                if name in backups:
                    store.cp_file(backups[name], name)
                elif store.exists(name):
                    store.rm_file(name)
        except Exception:
            disposable = list(staged.values())
            kept = ", ".join(f"{name} at {backup}" for name, backup in backups.items())
            raise InputError(f"writing {path} failed halfway ({error}). The old files are kept: {kept}") from None
        raise
    else:
        for name in old:
            if name not in new:
                store.rm_file(name)
    finally:
        for name in disposable:
            with contextlib.suppress(Exception):
                store.rm_file(name)
        store.invalidate_cache()


def _move(store: Any, source: str, target: str) -> None:
    if getattr(store, "local_file", False):
        os.replace(source, target)
    else:
        store.cp_file(source, target)


def _is_object_store(store: Any) -> bool:
    """fsspec has no flag for this, but its clients for S3, Google Cloud and Azure are the asynchronous ones."""
    return bool(getattr(store, "async_impl", False))


def _make_parent(store: Any, name: str) -> None:
    """An object store has no folders, and would take this as a request for a new bucket."""
    if not _is_object_store(store):
        store.makedirs(name.rpartition("/")[0] or "/", exist_ok=True)

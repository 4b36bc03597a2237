"""Unpacking a downloaded zip or tar archive. Nothing leaves the folder, and no link, device or permission is made."""

import bz2
import gzip
import lzma
import os
import posixpath
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from optihost.errors import InputError
from optihost.io.formats import containers
from optihost.io.locations import urls

MAX_GROWTH = 100
"""An archive may unpack to this many times its size, or to `ALWAYS_ALLOWED` bytes if that is more."""
ALWAYS_ALLOWED = 2**30
MAX_ENTRIES = 100_000

_BLOCK = 2**20
_MAX_HEADER = 2**20
_MAX_LINKS = 40
_OPENERS: dict[str, Callable[..., Any]] = {"gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open, "tar": open}
# zipfile raises RuntimeError for a password or an unknown compression, and tarfile recurses on a chain of headers.
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, ValueError, RuntimeError)


def unpack(archive: Path, folder: Path, source: str) -> None:
    """Fill `folder`. `source` is the archive's name in errors."""
    kind = containers.kind_of(archive)
    try:
        unpacker = _Unpacker(folder, source, max(ALWAYS_ALLOWED, MAX_GROWTH * archive.stat().st_size))
        folder.mkdir(parents=True, exist_ok=True)
        if kind == "zip":
            unpacker.zip(archive)
        else:
            with _OPENERS[kind or "tar"](archive, "rb") as stream:
                if stream.read(containers.HEAD)[containers.TAR_MARK] != b"ustar":
                    raise InputError(f"{source} is a {kind} archive of one file, not a tar archive. Unpack it first.")
                stream.seek(0)
                unpacker.tar(stream)
        unpacker.copy_links()
    except (*_DAMAGE, OverflowError, IndexError) as error:
        raise InputError(f"cannot unpack {source}, which may be damaged or cut short: {error}") from None
    except OSError as error:
        raise InputError(f"cannot unpack {source}: {error.strerror or error}") from None


class _Unpacker:
    def __init__(self, folder: Path, source: str, limit: int) -> None:
        self.folder, self.source, self.limit = folder, source, limit
        self.size = self.entries = 0
        self.links: dict[str, str] = {}

    def zip(self, archive: Path) -> None:
        with zipfile.ZipFile(archive) as opened:
            self.count(sum(member.file_size for member in opened.infolist()))  # zipfile reads no more than these say
            for member in opened.infolist():
                name = member.filename.replace("\\", "/")
                if stat.S_ISLNK(member.external_attr >> 16):
                    with opened.open(member) as link:
                        self.link(name, posixpath.join(posixpath.dirname(name), os.fsdecode(link.read(4096))))
                elif (path := self.place(name)) and not name.endswith("/"):
                    _write(opened.open(member), path)

    def tar(self, stream: IO[bytes]) -> None:
        bounded: Any = _SmallReads(stream, self.source)
        with tarfile.TarFile(fileobj=bounded) as opened:
            end = 0
            for member in opened:
                if member.size < 0 or member.offset < end:
                    raise tarfile.ReadError("an entry has a wrong size")
                self.count(member.size + member.offset_data - member.offset)
                end = member.offset_data
                if member.issym():
                    self.link(member.name, posixpath.join(posixpath.dirname(member.name), member.linkname))
                elif member.islnk():
                    self.link(member.name, member.linkname)
                elif not (member.isfile() or member.isdir()):
                    raise InputError(f"{self.source} holds {member.name!r}, which is neither a file nor a folder")
                elif (path := self.place(member.name)) and (content := opened.extractfile(member)):
                    _write(content, path)
            # tarfile takes a damaged or missing header for the end, and a checksum is compared only at the true end.
            stream.seek(opened.offset)
            if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it has no proper end")
            while block := stream.read(_BLOCK):
                self.count(len(block))

    def count(self, size: int) -> None:
        self.size += size
        if self.size > self.limit:
            raise InputError(
                f"{self.source} unpacks to more than {self.limit:,} bytes. If you trust it, unpack it yourself."
            )

    def place(self, name: str) -> Path | None:
        """Where an entry goes, or None for the root and for what macOS adds to its archives."""
        self.entries += 1
        if self.entries > MAX_ENTRIES:
            raise InputError(
                f"{self.source} has more than {MAX_ENTRIES:,} entries. If you trust it, unpack it yourself."
            )
        if not name.strip("./") and ".." not in name:
            return None
        path = urls.inside(name, self.source)
        return None if "__MACOSX" in path.parts or path.name.startswith("._") else self.folder / path

    def link(self, name: str, target: str) -> None:
        if self.place(name):
            self.links[posixpath.normpath(name)] = posixpath.normpath(target)

    def copy_links(self) -> None:
        for name, target in self.links.items():
            for _ in range(_MAX_LINKS):
                target = self.links.get(target, target)
            real = Path(os.path.normpath(self.folder / target))
            if not real.is_relative_to(self.folder) or not real.is_file():
                raise InputError(f"{self.source} holds the link {name!r}, which leads to no file in the archive")
            self.count(real.stat().st_size)
            _write(real.open("rb"), self.folder / name)


class _SmallReads:
    """tarfile reads a long name or an extended header whole, whatever size it claims."""

    def __init__(self, stream: IO[bytes], source: str) -> None:
        self._stream, self._source, self.seek, self.tell = stream, source, stream.seek, stream.tell

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _MAX_HEADER:
            raise InputError(f"{self._source} is damaged: it has a header of {size:,} bytes")
        return self._stream.read(size)


def _write(content: IO[bytes], path: Path) -> None:
    with content:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            shutil.copyfileobj(content, file, _BLOCK // 2)

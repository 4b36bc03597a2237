"""A SavedModel's folder: which files in it are the model's own, and replacing those and no others."""

import contextlib
import errno
import logging
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path, PurePosixPath, PureWindowsPath

from google.protobuf.message import DecodeError

from optihost.errors import InputError, os_errors
from optihost.io.formats import files, folders, protos, provenance, replacing, switching, warmup_requests, wire
from optihost.io.formats.folders import Content
from optihost.io.formats.joining import join
from optihost.io.formats.provenance import Readers, Stamp
from optihost.io.formats.wire import Piece

SAVED_FILES = ("saved_model.pb", "saved_model.pbtxt")
FOLDERS = ("variables", "assets", "assets.extra", "debug")
HEAD = 2**16
"""How much of a saved_model.pb `is_saved_model` needs."""

_TOP_FILES = (*SAVED_FILES, "fingerprint.pb", "keras_metadata.pb", "tfhub_module.pb")
# A server takes these as the model's own, so they must not outlive it.
_EXTRAS = (
    "model.tflite",
    warmup_requests.FILE,
    "assets.extra/batching_params.pbtxt",
    "assets.extra/saved_model_config.pb",
)
_OWN = re.compile(r"variables/variables(\.index|(\.data)?-\d+-of-\d+)?|debug/saved_model_debug_info\.pb")
_ASSET_COLLECTION = "saved_model_assets"
_META_GRAPHS, _COLLECTIONS, _ASSETS = (number << 3 | wire.LENGTH for number in (2, 4, 6))
# How a mount point, or a folder whose parent is read-only, refuses to be replaced.
_IMMOVABLE = (errno.EXDEV, errno.EBUSY, errno.EACCES, errno.EPERM, errno.EROFS)


class Origin:
    """The folder that a model was read from, and those of its files that are the model's own."""

    def __init__(self, folder: Path, follow_links: bool = False) -> None:
        self.folder = folder.resolve()
        self.strangers: list[str] = []
        """What else is in the folder."""
        self.contents = folders.listing(folder, self._sort, follow_links)
        self._stamps = {name: Stamp.of(self.folder / name) for name, each in self.contents.items() if each is not None}
        try:
            own = {name: Readers.of(self.folder / name) for name in self.contents}
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
        self.readers = {name: [own[each] for each in _within(name)] for name in self._stamps}
        """For each file, who may read it and enter the folders between it and the model's."""

    def _sort(self, name: str) -> bool:
        if not (is_own := is_own_name(name)):
            self.strangers.append(name)
        return is_own

    def leave_hidden(self, named: Collection[str]) -> None:
        """A model may open an asset that it does not name, as decision forests do, but not one such as .env."""
        hidden = [name for name in self.contents if "/." in name and not any(name in _within(each) for each in named)]
        self.strangers += [name for name in hidden if name.rpartition("/")[0] not in hidden]
        for name in hidden:
            del self.contents[name]

    def check_unchanged(self, names: Collection[str]) -> None:
        for name in names:
            if name in self._stamps and self._stamps[name] != Stamp.of(self.folder / name):
                raise provenance.changed(self.folder / name)


def _within(name: str) -> list[str]:
    """A relative name, and those of the folders that it is in."""
    return [name, *map(str, PurePosixPath(name).parents[:-1])]


def is_own_name(name: str) -> bool:
    """Whether a file or a folder of this relative name is a part of a SavedModel, which a result then has too."""
    return _is_standard(name) or name.startswith(("assets/", "assets.extra/")) or bool(_OWN.fullmatch(name))


def _is_standard(name: str) -> bool:
    return name in _TOP_FILES or name in FOLDERS


def note(folder: Path) -> None:
    """Note a SavedModel as a source of the current run."""

    def parts(top: str) -> Iterator[Path]:
        names = (f"{top}/{name}" for name in folders.entries(folder / top))
        return (folder / each for name in names if is_own_name(name) and "/." not in name for each in _within(name))

    sources = provenance.current()
    sources.note([folder, *(folder / name for name in SAVED_FILES), *set(parts("variables"))])
    sources.note(set(parts("assets")), is_data=True)
    # Saving in place replaces or removes these, and must not do so to one that has come since.
    sources.stamps |= {folder.resolve() / name: Stamp.of(folder / name) for name in _EXTRAS}


def is_saved_model(head: bytes) -> bool:
    """People also call a frozen graph saved_model.pb, in a folder of other things."""
    return head.startswith((b"\x08", b"\x12")) or b"meta_graphs" in head


def asset_name(filename: str) -> str:
    return f"assets/{PureWindowsPath(filename).as_posix()}"


def asset_names(data: Piece) -> set[str]:
    """The files in assets/ that a saved_model.pb names, as far as it can be read."""
    names: set[str] = set()
    with contextlib.suppress(DecodeError, InputError):
        if (text := files.as_text(data, SAVED_FILES[1])) is not None:
            data = files.parse_text(text, protos.message_class("SavedModel"), SAVED_FILES[1]).SerializeToString()
        view = memoryview(data)
        for body in (view[start:end] for tag, _, start, end in wire.fields(view) if tag == _META_GRAPHS):
            fields = (body[start:end] for tag, start, _, end in wire.fields(body) if tag in (_COLLECTIONS, _ASSETS))
            meta = protos.message_class("MetaGraphDef").FromString(b"".join(fields))
            packed = meta.collection_def[_ASSET_COLLECTION].any_list.value
            older = [protos.message_class("AssetFileDef").FromString(each.value) for each in packed]
            names |= {asset_name(each.filename) for each in (*meta.asset_file_def, *older)}
    return names


def merge(
    old: Collection[str], new: Collection[str], read_old: Callable[[str], Piece], read_new: Callable[[str], Piece]
) -> tuple[list[str], list[str]]:
    """Of a new model's files, those to write into a folder that holds the `old` ones; and of those, the ones to remove.

    Only the old model's own files are replaced or removed. Everything else in the folder is the user's.
    """
    own = {name for name in old if name in _TOP_FILES or name in _EXTRAS or _OWN.fullmatch(name)}
    if any(name.startswith("assets/") for name in old):
        own |= {name for main in SAVED_FILES if main in old for name in asset_names(read_old(main)) if name in old}
    written = []
    for name in new:
        top = name.partition("/")[0]
        if top in FOLDERS and top in old:
            own.add(top)  # a link in a folder's place goes, and what it points to is left alone
        elif top in FOLDERS and (blocked := [each for each in PurePosixPath(name).parents if str(each) in old]):
            raise InputError(f"the new model needs a folder at {blocked[0]}, where a file or a link is. Move it away.")
        if name in own or top == "assets.extra" or name not in old:
            written.append(name)
        elif top == "assets" and read_old(name) != read_new(name):
            raise InputError(f"the new model would replace {name}, which is no part of the old one. Move it away.")
    return written, sorted(own - {*written})


def say_removed(removed: Collection[str], folder: object) -> None:
    """Name the extras that went with the old model, since nothing takes their place."""
    if extras := [name for name in _EXTRAS if name in removed]:
        logging.getLogger("optihost").info("removed with the old model in %s: %s", folder, ", ".join(extras))


def check(folder: Path) -> None:
    """Clear up after killed runs, and raise InputError unless a SavedModel may be written here."""
    target = folder.resolve()
    if target.exists() and not target.is_dir():
        raise InputError(f"cannot write the folder {folder}: it is a file")

    def rescue(workspace: Path) -> None:
        switching.settle(workspace, target)
        if target.is_dir() and not any(os.path.lexists(target / name) for name in SAVED_FILES):
            folders.recover(workspace, target)

    replacing.clear_abandoned(target / SAVED_FILES[0], rescue)
    replacing.clear_abandoned(target, rescue)
    if target.is_dir() and _visible(target) and not any(is_saved_file(target / name) for name in SAVED_FILES):
        raise InputError(f"cannot write {folder}: it is a folder that is not a SavedModel")


def _visible(folder: Path) -> list[str]:
    return [name for name in os.listdir(folder) if not replacing.TEMPORARY.fullmatch(name)]


def is_saved_file(file: Path) -> bool:
    """Whether a file has the name and the content of a SavedModel's main file."""
    if file.name not in SAVED_FILES or not file.is_file():
        return False
    with file.open("rb") as opened:
        return is_saved_model(opened.read(HEAD))


def write(folder: Path, contents: Mapping[str, Content], origin: Origin | None = None) -> None:
    """Write a SavedModel, in the place of the one that is there. A failure leaves the folder as it was."""
    with os_errors(f"cannot write {folder}"):
        target = folder.resolve()
        if not target.is_dir():
            check(folder)
            target.parent.mkdir(parents=True, exist_ok=True)
            if _create(target, contents, origin):
                return
        with replacing.locked(target):
            check(folder)
            say_removed(_replace(target, contents, origin), folder)


def _gather(target: Path, contents: Mapping[str, Content], origin: Origin | None) -> dict[str, Content]:
    if origin is None:
        return dict(contents)
    _check_sources(target, contents, origin)
    if target != origin.folder and target.is_relative_to(origin.folder):  # an earlier result is no part of the model
        prefix = f"{target.relative_to(origin.folder).as_posix()}/"
        return {name: content for name, content in contents.items() if not f"{name}/".startswith(prefix)}
    return dict(contents)


def _create(target: Path, contents: Mapping[str, Content], origin: Origin | None) -> bool:
    """False if another run has made the folder meanwhile."""
    contents = _gather(target, contents, origin)
    with replacing.temporary(target, is_folder=True) as workspace:
        folders.fill(workspace / "new", contents, origin.readers if origin else {}, target)
        if replacing.is_lasting():
            folders.flush(workspace / "new")
        _commit(target, contents, origin)
        try:
            (workspace / "new").rename(target)
        except OSError:
            if target.is_dir():
                return False
            raise
    if replacing.is_lasting():
        replacing.conclude(target)
    return True


def _check_sources(target: Path, contents: Mapping[str, Content], origin: Origin | None) -> None:
    provenance.current().check_replaceable(target)
    if origin:
        origin.check_unchanged([name for name, content in contents.items() if isinstance(content, Path)])


def _commit(target: Path, contents: Mapping[str, Content], origin: Origin | None) -> None:
    _check_sources(target, contents, origin)
    replacing.announce_swap()


def _replace(target: Path, contents: Mapping[str, Content], origin: Origin | None) -> list[str]:
    """Returns the old files that were removed."""
    contents, old = _gather(target, contents, origin), set[str]()
    for name in _visible(target):
        is_folder = name in FOLDERS and (target / name).is_dir() and not (target / name).is_symlink()
        old |= {f"{name}/{inner}" for inner in folders.entries(target / name)} if is_folder else {name}
    for name in old & {*_TOP_FILES, *_EXTRAS}:
        if (target / name).is_dir():
            raise InputError(f"cannot write {target / name}: it is a folder")

    def read_new(name: str) -> Piece:
        content = contents[name]
        return files.read(content) if isinstance(content, Path) else join(content or ())

    names = [name for name, content in contents.items() if content is not None]
    written, removed = merge(old, names, lambda name: files.read(target / name), read_new)
    skipped = {*names} - {*written}
    contents = {name: content for name, content in contents.items() if name not in skipped}
    if old <= {*written, *removed} and not _holds_current_folder(target):
        try:
            if _exchange(target, contents, removed, origin):
                return removed
        except OSError as error:
            if error.errno not in _IMMOVABLE:
                raise
    # A folder with other things in it, a mount point and a shell's folder have to stay where they are.
    with replacing.temporary(target / SAVED_FILES[0], is_folder=True) as workspace:
        changed = {
            name: content
            for name, content in contents.items()
            if name.partition("/")[0] in removed or not folders.is_same_file(content, target / name)
        }
        folders.fill(workspace / "new", changed, origin.readers if origin else {}, target, removed)
        folders.flush(workspace / "new")
        _commit(target, contents, origin)
        _switch(workspace, target, removed)
    return removed


def _switch(workspace: Path, target: Path, removed: list[str]) -> None:
    added = list(folders.entries(workspace / "new"))
    if len(added) == 1 and not removed:
        (workspace / "new" / added[0]).replace(target / added[0])
        replacing.conclude(target / added[0])
    elif not switching.switch(workspace, target, removed):
        folders.move_in(workspace, target, removed, SAVED_FILES)
    replacing.conclude(target)


def _exchange(target: Path, contents: Mapping[str, Content], removed: list[str], origin: Origin | None) -> bool:
    """Replace the whole folder in one step. False if it has gained a file of the user's in the meantime."""
    before = set(folders.entries(target))
    with replacing.temporary(target, is_folder=True) as workspace:
        new = workspace / "new"
        folders.fill(new, contents, origin.readers if origin else {}, target, removed)
        folders.inherit_folders(target, new)
        folders.flush(new)
        if set(folders.entries(target)) != before:
            return False
        _commit(target, contents, origin)
        if folders.exchange(new, target):
            replacing.conclude(target)
        else:
            with replacing.temporary(target / SAVED_FILES[0], is_folder=True) as inner:
                new.rename(inner / "new")
                _switch(inner, target, removed)
    return True


def _holds_current_folder(target: Path) -> bool:
    try:
        return Path.cwd().is_relative_to(target)
    except OSError:
        return False

"""Changing several files of a folder in one step, while the folder and all else in it stay where they are.

A workspace in the folder has the old files in old/, the new ones in new/, and a link that points to old/. Each name
that is to change becomes a link through that one, which no reader notices. One rename then points it to new/, and the
files take the places of their links. So wherever this is killed, every name reads as the old one or every name as the new.
"""

import contextlib
import os
import shutil
from collections.abc import Collection
from pathlib import Path

from optihost.io.formats import folders, replacing
from optihost.io.formats.replacing import SWITCH

_SIDES = ("old", "new")


def switch(workspace: Path, folder: Path, removed: Collection[str]) -> bool:
    """Put the files of `workspace`/new into `folder`, and take the `removed` ones out. A failure undoes it.

    False, with nothing changed, where the file system has no links.
    """
    old, new, spare = workspace / "old", workspace / "new", workspace / "spare"
    names = sorted({*removed, *(name for name in folders.entries(new) if name.partition("/")[0] not in removed)})
    try:
        (workspace / SWITCH).symlink_to("old", target_is_directory=True)
    except OSError:
        return False
    parents = {folder, *((folder / name).parent for name in names)}
    try:
        old.mkdir()
        for name in names:
            _keep(folder / name, old / name)
        for side in (old, new):
            folders.inherit_folders(folder, side)
        workspace.chmod(0o711)  # a server reads through it
        folders.flush(workspace)
        replacing.flush(folder)
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            spare.symlink_to(_link_text(workspace, name))
            spare.replace(folder / name)
        for parent in parents:
            replacing.flush(parent)
        spare.symlink_to("new", target_is_directory=True)
        spare.replace(workspace / SWITCH)
    finally:
        # If this keeps failing, the links still read as one model, and the next run settles them.
        for _ in range(2):
            with contextlib.suppress(OSError):
                settle(workspace, folder)
    return True


def _keep(file: Path, kept: Path) -> None:
    if not os.path.lexists(file):
        return
    kept.parent.mkdir(parents=True, exist_ok=True)
    if file.is_symlink():
        kept.symlink_to(os.path.realpath(file))
        return
    try:
        os.link(file, kept)
    except OSError:  # as for another user's file
        shutil.copy2(file, kept)
        replacing.inherit(file, kept)


def _link_text(workspace: Path, name: str) -> str:
    return f"{'../' * name.count('/')}{workspace.name}/{SWITCH}/{name}"


def settle(workspace: Path, folder: Path) -> None:
    """Replace each link into the workspace by the file that it reads as. This also completes what a killed run left."""
    if not (workspace / SWITCH).is_symlink():
        return
    replacing.flush(workspace)
    side = os.readlink(workspace / SWITCH)
    held = {
        name for each in _SIDES if not (workspace / each).is_symlink() for name in folders.entries(workspace / each)
    }
    parents = set()
    for name in sorted({*held, *(name.partition("/")[0] for name in held)}):
        link, file = folder / name, workspace / side / name
        if not link.is_symlink() or os.readlink(link) != _link_text(workspace, name):
            continue
        parents.add(link.parent)
        # A workspace can come with a download, so nothing is taken from outside it.
        if not (os.path.lexists(file) and file.parent.resolve().is_relative_to(workspace)):
            link.unlink()
        elif file.is_symlink() or not file.is_dir():
            file.replace(link)
        elif not folders.exchange(file, link):  # a folder cannot be renamed over a link
            link.unlink()
            file.rename(link)
    for parent in parents:
        replacing.flush(parent)
    (workspace / SWITCH).unlink()

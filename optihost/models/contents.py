"""The files of a SavedModel beside its saved_model.pb: the checkpoint, the assets and the extras."""

from collections.abc import Collection, Sequence
from pathlib import Path, PureWindowsPath

from optihost.errors import InputError
from optihost.io.formats import files, provenance, saved_folder
from optihost.io.formats.checkpoint import Checkpoint
from optihost.io.formats.checkpoint_writer import Revision
from optihost.io.formats.folders import Content
from optihost.io.formats.saved_folder import SAVED_FILES, asset_name
from optihost.models import collections
from optihost.models.meta_graph import MetaGraph
from optihost.models.meta_model import naming

CHECKPOINT = "variables/variables"


def named_assets(metas: Sequence[MetaGraph]) -> set[str]:
    return {asset_name(each.filename) for meta in metas for each in collections.assets(meta.proto)}


class Contents:
    def __init__(
        self, folder: Path, read_from: saved_folder.Origin | None = None, assets: Collection[str] = ()
    ) -> None:
        """`assets` are those that the model names. Without `read_from`, the model has no folder yet."""
        self._folder, self.read_from = folder, read_from
        self.files: dict[str, Content] = {}
        if read_from:
            read_from.leave_hidden(assets)
            # A fingerprint describes the original, and no loader needs one.
            stale = (*SAVED_FILES, "fingerprint.pb")
            self.files = {name: each for name, each in read_from.contents.items() if name not in stale}

    def secure(self, checkpoint: Checkpoint | None) -> None:
        """Copy the files to memory if the result may outlive them. Raises if one has changed since it was listed."""
        if provenance.must_copy():
            opened = checkpoint.opened if checkpoint else {}
            for name, content in self.files.items():
                if isinstance(content, Path):
                    with naming(str(self._folder / name)):
                        self.files[name] = [opened.get(content) or content.read_bytes()]
        if self.read_from:  # a save between reading the graph and reading the weights would have mixed two models
            self.read_from.check_unchanged([*SAVED_FILES, *self.files])

    def check_assets(self, meta: MetaGraph) -> None:
        for asset in collections.assets(meta.proto):
            name = PureWindowsPath(asset.filename)  # which reads both kinds of separator
            if name.anchor or ".." in name.parts or "\0" in asset.filename:
                raise InputError(f"{self._folder}: the asset name {asset.filename!r} leads outside the model's folder")
            if asset_name(asset.filename) not in self.files:
                meta.notes.append(f"The model names the asset {asset.filename!r}, which is not in its folder.")

    def leave_assets(self, names: set[str], kept: set[str]) -> None:
        """An asset may be a folder, and may lie in one that another asset names."""
        for name in list(self.files):
            if _is_among(name, names) and not _is_among(name, kept):
                del self.files[name]

    def asset_path(self, filename: str, scratch: Path) -> Path:
        """Where an asset is as it was read. What has been copied to memory is written under `scratch`."""
        asset = asset_name(filename)
        held = {n: each for n, each in self.files.items() if _is_among(n, [asset]) and isinstance(each, Sequence)}
        for name, pieces in held.items():
            files.write(scratch / name, pieces)
        return ((scratch if held else self._folder) / asset).absolute()

    def checkpoint_files(self) -> list[str]:
        return [name for name, each in self.files.items() if name.startswith(CHECKPOINT) and each is not None]

    def checkpoint_bytes(self) -> int:
        contents = [self.files[name] for name in self.checkpoint_files()]
        return sum(each.stat().st_size if isinstance(each, Path) else sum(map(len, each or ())) for each in contents)

    def replace_checkpoint(self, checkpoint: Revision | None) -> None:
        for name in self.checkpoint_files():
            del self.files[name]
        if checkpoint:
            self.files |= {CHECKPOINT + end: data for end, data in checkpoint.files().items()}


def _is_among(name: str, assets: Collection[str]) -> bool:
    return any(f"{name}/".startswith(f"{asset}/") for asset in assets)

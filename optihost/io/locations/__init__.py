"""Finding a model where it lies, and putting a result where it should go. The readers and writers see only local paths."""

from optihost.io.locations.destinations import check_destination, is_stdout, publish, reserve_stdout
from optihost.io.locations.noting import note_inputs, note_model
from optihost.io.locations.sources import fetch_checkpoint, localize, model_name, repository_at
from optihost.io.locations.urls import is_url, name_of

__all__ = [
    "check_destination",
    "fetch_checkpoint",
    "is_stdout",
    "is_url",
    "localize",
    "model_name",
    "name_of",
    "note_inputs",
    "note_model",
    "publish",
    "repository_at",
    "reserve_stdout",
]

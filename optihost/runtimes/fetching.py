"""From whatever names a model to a local path that the readers take. A Keras file or a text form is converted on the way."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from optihost.io.formats import containers
from optihost.io.locations import noting, urls
from optihost.io.locations.sources import fetch_checkpoint, find_model, scratch
from optihost.models import text_form
from optihost.pipeline.task import Task


@contextlib.contextmanager
def fetch(model: Any, task: Task, notes: list[str] | None = None) -> Iterator[tuple[Any, Task]]:
    """A local model, and the task with a local checkpoint. Both are noted as the sources of the current run."""
    noting.note_model(model)
    noting.note_checkpoint(task.source.checkpoint)
    with fetch_model(model, task, notes) as source:
        implied = _implied_checkpoint(model, source) if task.needs_values else None
        with fetch_checkpoint(task.source.checkpoint or implied) as checkpoint:
            yield source, task.variant(checkpoint=checkpoint) if checkpoint else task


@contextlib.contextmanager
def fetch_model(source: Any, task: Task | None = None, notes: list[str] | None = None) -> Iterator[Any]:
    """The local path of a SavedModel, a .meta file or a graph, for the length of the block. What is no path is as given."""
    with contextlib.ExitStack() as stack:
        if isinstance(source, str | os.PathLike):
            source = stack.enter_context(find_model(source, notes))
            if (kind := containers.kind_of(Path(source))) in containers.KERAS:
                from optihost.runtimes.conversion import from_keras

                exported = stack.enter_context(scratch(str(Path(source)), "exported"))
                stack.enter_context(from_keras.exported(Path(source), kind, exported, task or Task.of({})))
                source = str(exported)
            elif text_form.is_text_form(Path(source)):
                parsed = stack.enter_context(scratch(os.fspath(source), "parsed.pb"))
                parsed.write_bytes(text_form.read(Path(source)))
                source = str(parsed)
        yield source


def _implied_checkpoint(source: Any, fetched: Any) -> str | None:
    """Where `fetch_model` found a .meta file by way of its checkpoint, or in an archive: that checkpoint."""
    if isinstance(fetched, str) and fetched.endswith(".meta") and not urls.name_of(os.fspath(source)).endswith(".meta"):
        return fetched.removesuffix(".meta")
    return None

"""The errors that optihost raises on purpose, and how their messages name things."""

import contextlib
import re
from collections.abc import Iterable, Iterator


class OptihostError(Exception):
    """The base of every deliberate error.

    Its message is complete without a traceback, and `exit_status` is the command's.
    """

    exit_status = 1

    def __str__(self) -> str:
        return without_secrets(super().__str__())


class InputError(OptihostError):
    """A model, a name or an option is wrong."""

    exit_status = 2


class EditError(OptihostError):
    """An edit makes no sense, such as one that changes a value's type. Uncaught, it becomes an `OptimizerError`."""


class OptimizerError(OptihostError):
    """An optimizer raised, or its result failed the host's checks. It has the `optimizer` and the `reason`."""

    def __init__(self, optimizer: str, reason: str) -> None:
        super().__init__(optimizer, reason)
        self.optimizer = optimizer
        self.reason = reason

    def __str__(self) -> str:
        return f"optimizer {self.optimizer!r} failed: {self.reason}"


class Cancelled(OptihostError):
    """The run was stopped by its cancel token or its deadline."""


class OptihostWarning(UserWarning):
    """The category of optihost's warnings, as when `keep_going` rolls an optimizer back."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choices nearest to a misspelled word, or nothing if none is near."""
    import difflib

    pool = sorted(set(choices))
    if len(pool) > 500:
        # difflib takes seconds over a large graph's names, so shared trigrams make a short list first.
        grams = {word[start : start + 3] for start in range(max(1, len(word) - 2))}
        pool.sort(key=lambda name: (-sum(gram in name for gram in grams), abs(len(name) - len(word))))
        del pool[500:]
    lowered = word.lower()
    near = [name for name in pool if name.lower() == lowered]
    near += difflib.get_close_matches(word, pool, n=3, cutoff=0.6)
    near += [name for name in pool if lowered in name.lower().split("/")]
    shown = list(dict.fromkeys(near))[:3]
    return f" Did you mean {' or '.join(map(repr, shown))}?" if shown else ""


def without_secrets(text: str) -> str:
    """Text with no password in its URLs, and no query, which is often a token, in its web URLs."""
    if "://" not in text:
        return text
    text = re.sub(r"(?<=://)[^\s/?@:]*:[^\s/?]*@|(?:(?<=http://)|(?<=https://))[^\s/?]*@", "", text)
    return re.sub(r"(https?://[^\s?]*)\?\S*?(?=[:,.)'\"]*(\s|$))", r"\1", text)


def printable(text: str) -> str:
    """Text from a model with its control characters spelled out, so that it cannot drive a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def require_modules(work: str, extra: str, *modules: str) -> None:
    """Raise InputError unless these are installed. `extra` is the one of optihost's that brings them."""
    import importlib.util

    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise InputError(f"{work} needs {' and '.join(missing)}. Run: pip install 'optihost[{extra}]'")


@contextlib.contextmanager
def os_errors(what: str) -> Iterator[None]:
    """Turn an OSError in the block into an InputError that says `what`, and then the system's reason."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{what}: {error.strerror or error}") from None

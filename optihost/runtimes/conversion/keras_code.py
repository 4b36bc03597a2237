"""Finding what in a Keras model's configuration would run its author's code, or reach outside its file.

Keras's safe mode does most of this for Keras 3, but tf-keras has none for an .h5 file, and imports any module it is told.
"""

import re
from collections.abc import Iterator
from typing import Any

_KERAS_MODULE = re.compile(r"builtins|(tensorflow\.|tf_)?keras(\.(?!utils|saving|datasets|export|config)\w+)*")
_LAYERS_WITH_CODE = ("__lambda__", "TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer")
_PURE_FUNCTION = re.compile(
    r"(compat\.v[12]\.)?((math|nn|linalg|image|signal|strings|bitwise|random|sparse|ragged|__operators__)\.[\w.]+"
    r"|(?!.*(py_func|numpy_function|load_|_file|print|function))\w+)"
)


def entries(config: Any) -> Iterator[dict[str, Any]]:
    """Each serialized object in a configuration, at any depth."""
    pending = [config]
    while pending:
        each = pending.pop()
        if isinstance(each, dict):
            if "class_name" in each:
                yield each
            # A model is loaded uncompiled, so its optimizer, losses and metrics are never made.
            pending += [value for key, value in each.items() if key != "compile_config"]
        elif isinstance(each, list):
            pending += each


def foreign_module(entry: dict[str, Any]) -> str | None:
    """The module that an object comes from, unless that is Keras or the program that saved the model."""
    module = entry.get("module")
    is_own = module is None or module == "__main__" or _KERAS_MODULE.fullmatch(str(module))
    return None if is_own else str(module)


def hazard(config: Any, trusted: set[str]) -> str | None:
    """The first object that would run code or read a file, in words. `trusted` names what the user has supplied."""
    for entry in entries(config):
        kind, settings = str(entry["class_name"]), entry.get("config")
        name = settings if kind == "function" and isinstance(settings, str) else kind
        settings = settings if isinstance(settings, dict) else {}
        label = f"the {kind} layer {settings['name']!r}" if "name" in settings else repr(name)
        if name in trusted:
            continue
        if kind in _LAYERS_WITH_CODE:
            return "a Python lambda" if kind == "__lambda__" else label
        if kind == "Lambda" and any(
            str(key).endswith("_type") and value == "lambda" for key, value in settings.items()
        ):
            return f"{label}, which holds Python code"
        if kind == "Lambda" and "function_type" in settings and str(settings.get("function")) not in trusted:
            return f"{label}, which calls {settings.get('function')!r}"
        if module := foreign_module(entry):
            return f"{label}, from the module {module!r}"
        if kind == "TFOpLambda" and not _PURE_FUNCTION.fullmatch(str(settings.get("function"))):
            return f"{label}, which calls tf.{settings.get('function')}"
        if isinstance(settings.get("vocabulary"), str):
            return f"{label}, which reads the file {settings['vocabulary']!r}"
    return None

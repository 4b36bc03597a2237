"""What makes TensorFlow refuse a node as it loads a graph: its attributes, or the known shapes of its inputs."""

import functools
from collections.abc import Sequence
from typing import Any

from optihost.errors import suggest
from optihost.io.formats import attrs as attr_codec
from optihost.ir.store.forms import Form, has_type
from optihost.ops import fitting, registry
from optihost.ops.facts import Fact
from optihost.ops.signatures import Signature


def attribute_fault(form: Form) -> str | None:
    """What is wrong with a node's attributes, in words that do not depend on the others. None for an unknown op."""
    signature, attrs = form.signature, form.attrs
    if signature is None:
        return None
    for name in attrs:
        if name not in signature.attr_types and not name.startswith("_"):
            return f"{form.op} has no attribute {name!r}.{suggest(name, signature.attr_types)}".removesuffix(".")
    for name, declared, allowed, least in _limits(signature):
        if name not in attrs:
            if form.op == "Const" and name == "value":
                continue  # it is kept outside the form
            return f"{form.op} needs the attribute {name!r}"
        value = attrs[name]
        if form.proto.attr.get(name) is not None and form.proto.attr[name].placeholder:
            continue  # a generic function's caller gives it
        if not has_type(value, declared):
            return f"the attribute {name!r} of {form.op} must be of type {declared}"
        for each in value if isinstance(value, tuple) else [value]:
            if allowed and each not in allowed:
                return f"{form.op} does not take {name}={_shown(each)}, only {', '.join(map(_shown, allowed))}"
        if least is not None and (len(value) if isinstance(value, tuple) else value) < least:
            return f"{form.op} needs {'a length of ' * isinstance(value, tuple)}at least {least} for {name!r}"
    return None


@functools.lru_cache(maxsize=1024)
def _limits(signature: Signature) -> list[tuple[str, str, tuple[Any, ...], int | None]]:
    """Each attribute's name, type, allowed values if they are listed, and minimum."""
    return [
        (
            attr.name,
            attr.type,
            attr_codec.decode(attr.allowed_values) if attr.allowed_values.HasField("list") else (),
            attr.minimum if attr.has_minimum else None,
        )
        for attr in signature.proto.attr
    ]


def _shown(value: Any) -> str:
    return repr(value) if isinstance(value, str) else str(value)


def shapes_fit(form: Form, inputs: Sequence[Fact]) -> bool:
    """False only if one of TensorFlow's ops is sure to refuse inputs of which these facts hold."""
    rule = registry.find_shape_rule(form.op)
    try:
        if rule and all(fact.shape is not None for fact in inputs):
            rule(form.attrs, *inputs)
        fitting.require_fit(form.op, form.attrs, inputs)
    except (ValueError, IndexError):
        return False
    except (registry.Unfoldable, KeyError, TypeError, ArithmeticError):
        pass  # the rule cannot tell
    return True

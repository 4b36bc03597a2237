"""Reads the strings that C++'s REGISTER_OP takes for an op's attributes, inputs and outputs."""

import re
from collections.abc import Mapping

from google.protobuf import text_format

from optihost.io.formats.dtypes import HANDLES, QUANTIZED, DType
from optihost.io.formats.protos import Message

_CPP_TYPES = {"float": "float32", "double": "float64", "half": "float16"}
_FIELDS = {"string": "s", "int": "i", "float": "f", "bool": "b", **{k: k for k in ("type", "shape", "tensor", "func")}}
_NUMBERS = frozenset(DType) - HANDLES - {DType.string, DType.bool}
_TYPE_SETS = {
    "numbertype": _NUMBERS,
    "realnumbertype": _NUMBERS - QUANTIZED - {DType.complex64, DType.complex128},
    "quantizedtype": QUANTIZED,
}
_TYPE_SETS |= {"numerictype": _TYPE_SETS["numbertype"], "realnumerictype": _TYPE_SETS["realnumbertype"]}

_QUOTED = r"""'[^']*'|"[^"]*\""""
_ATTR = re.compile(
    rf"""\s*(?P<name>\w+)\s*:\s*(?P<list>list\s*\(\s*)?(?:(?P<kind>\w+)|\{{(?P<choices>(?:{_QUOTED}|[^}}'"])*)\}})(?(list)\s*\))
    \s*(?:>=\s*(?P<minimum>-?\d+)\s*)?(?:=\s*(?P<default>\S.*?)\s*)?""",
    re.VERBOSE | re.DOTALL,
)
_ARGUMENT = re.compile(r"\s*(\w+)\s*:\s*(Ref\s*\(\s*)?(?:(\w+)\s*\*\s*)?(\w+)(?(2)\s*\))\s*")


def fill_attr(attr: Message, spec: str) -> None:
    """Fill an AttrDef from "T: {float, half} = DT_FLOAT" or the like. Raises ValueError."""
    match = _ATTR.fullmatch(spec)
    if not match:
        raise ValueError(f"cannot read {spec!r}. Write it like 'T: type', 'N: int >= 1' or 'epsilon: float = 0.001'.")
    kind = match["kind"]
    if kind not in _FIELDS:
        kind = _allow(attr.allowed_values.list, spec, kind or match["choices"])
    attr.name, attr.type = match["name"], f"list({kind})" if match["list"] else kind
    if match["minimum"]:
        if not (match["list"] or kind == "int"):
            raise ValueError(f"in {spec!r}, only an int or a list can have a minimum")
        attr.has_minimum, attr.minimum = True, int(match["minimum"])
    if match["default"]:
        field = f"{_FIELDS[kind]}: {match['default']}"
        if match["list"]:
            field = "list {}" if re.fullmatch(r"\[\s*\]", match["default"]) else f"list {{ {field} }}"
        try:
            text_format.Parse(field.encode(), attr.default_value)
        except (text_format.ParseError, UnicodeError):
            raise ValueError(f"in {spec!r}, the default is no {attr.type}") from None


def _allow(allowed: Message, spec: str, choices: str) -> str:
    """List the strings or the types that an attribute may be, and return which of the two it is."""
    if strings := re.findall(_QUOTED, choices):
        allowed.s.extend(string[1:-1].encode() for string in strings)
        return "string"
    for name in choices.strip().rstrip(",").split(","):
        dtype = _dtype(name.strip())
        if dtype is None and name.strip() not in _TYPE_SETS:
            raise ValueError(f"in {spec!r}, {name.strip()!r} is not a type")
        allowed.type.extend([dtype] if dtype else sorted(_TYPE_SETS[name.strip()]))
    return "type"


def _dtype(name: str) -> DType | None:
    return DType.__members__.get(_CPP_TYPES.get(name, name)) or None


def fill_argument(argument: Message, spec: str, kinds: Mapping[str, str]) -> None:
    """Fill an ArgDef from "xs: N * T" or the like, given the type of each attribute. Raises ValueError."""
    match = _ARGUMENT.fullmatch(spec)
    if not match:
        raise ValueError(f"cannot read {spec!r}. Write it like 'x: T'.")
    argument.name, is_ref, argument.number_attr, kind = match.groups("")
    argument.is_ref = bool(is_ref)
    if argument.number_attr and kinds.get(argument.number_attr) != "int":
        raise ValueError(f"{spec!r} needs the attribute '{argument.number_attr}: int'")
    if kinds.get(kind) == "type":
        argument.type_attr = kind
    elif kinds.get(kind) == "list(type)":
        argument.type_list_attr = kind
    elif dtype := _dtype(kind):
        argument.type = int(dtype)
    else:
        raise ValueError(f"in {spec!r}, {kind!r} is neither a type nor a type attribute")

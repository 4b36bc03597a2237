"""Small random changes to bytes, to text, to a protobuf message, and to what JSON or TOML holds."""

import math

from optihost.io.formats import wire

ODD_VALUES = [
    0,
    -1,
    2**63,
    0.5,
    math.nan,
    math.inf,
    True,
    "",
    "x",
    "\0",
    "~x/é",
    [],
    [0],
    ["x"],
    [[1], 2],
    {},
    {"x": {}},
]
MARKS = [bytes([mark]) for mark in b'\0\x7f\x80\xff\n\x12\x1a"(),=:^<>[]{}&$-#\\'] + [b"\xff" * 9 + b"\x01", b"9" * 30]


def mutate(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        at, other, size = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1), rng.choice([1, 1, 2, 8, 40])
        kind = rng.randrange(7)
        if kind < 3 and at < len(data):
            data[at] = [data[at] ^ 1 << rng.randrange(8), rng.randrange(256), (data[at] + rng.choice([1, -1])) % 256][
                kind
            ]
        elif kind == 3:
            del data[at : at + size]
        elif kind == 4:
            data[at:at] = data[other : other + size]
        else:
            data[at : at + (kind == 5)] = rng.choice(MARKS)
    return bytes(data)


def mutate_message(rng, data, depth=0):
    """Change, drop, repeat or move one field at some depth, keeping the lengths around it right."""
    try:
        fields = list(wire.fields(data))
    except Exception:
        fields = []
    if not fields or rng.random() < 0.03 * depth:
        return mutate(rng, data)
    tag, start, payload, end = rng.choice(fields)
    if tag & 7 == wire.LENGTH and rng.random() < 0.85:
        changed = wire.field(tag >> 3, mutate_message(rng, data[payload:end], depth + 1))
    elif tag & 7 == wire.VARINT and rng.random() < 0.7:
        changed = wire.varint(tag) + wire.varint(
            rng.choice([0, 1, 2, 3, 9, 20, 101, 2**31, 2**40, 2**64 - 1, 2**64 - 2])
        )
    else:
        field = data[start:end]
        return rng.choice([data[:start] + data[end:], data + field, field + data[:start] + data[end:]])
    return data[:start] + changed + data[end:]


def mutate_text(rng, text):
    """A stray byte becomes a lone surrogate, as it does in a command's arguments."""
    return mutate(rng, text.encode()).decode(errors=rng.choice(["replace", "surrogateescape"]))


def mutate_tree(rng, tree):
    """Change or drop one entry at some depth of nested lists and dicts, often to a value of another type."""
    if isinstance(tree, str) and rng.random() < 0.6:
        return mutate(rng, tree.encode()).decode(errors="replace")
    if not (isinstance(tree, dict | list) and tree) or rng.random() < 0.1:
        return rng.choice(ODD_VALUES)
    changed, key = tree.copy(), rng.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
    if rng.random() < 0.1:
        del changed[key]
    else:
        changed[key] = mutate_tree(rng, tree[key])
    return changed

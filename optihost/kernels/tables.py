"""The layout of the graph's index: flat int32 tables, one row to an item, with named columns."""

from typing import Any, NamedTuple, TypeAlias

Ints: TypeAlias = Any
"""An integer array: NumPy's in a compiled kernel, a memoryview in an interpreted one. Only index it or take `len`."""


class Tables(NamedTuple):
    """The type of `graph.tables`: everything that a kernel knows about a graph.

    `nodes`, `edges`, `forms` and `tensors` are int32 arrays with a row for each item, and spare rows at the end. The
    other fields are internal.
    """

    nodes: Ints
    edges: Ints
    forms: Ints  # one row for each distinct op with its attributes
    runs: Ints  # stretches of a form's inputs or outputs that share a name and a type
    tensors: Ints  # one row for each constant's value; small ones with equal encodings share a row
    strings: Ints
    slots: Ints  # a hash table over strings
    pool: Ints  # the bytes of all strings
    counts: Ints
    queue: Ints  # scratch for searches that look a short way upstream


NONE = -1
"""-1, which means no row, or the end of a list."""

# counts
NODE_COUNT, EDGE_COUNT, FORM_COUNT, RUN_COUNT, TENSOR_COUNT, STRING_COUNT, POOL_COUNT = range(7)
STAMP = 7  # the MARK of the search in progress
WORK = 8  # the first node that may have become unused
COUNT_COLUMNS = 9

# nodes
NAME = 0  # a string
FORM = 1  # its row of forms: an op with its attributes, which many nodes share
FLAGS = 2
SCOPE = 3  # 0 at the top level, else `Function.scope`
FIRST_INPUT = 4  # data inputs are INPUTS consecutive edges from here
INPUTS = 5
FIRST_CONTROL = 6  # control inputs are a list of edges, linked by NEXT
FIRST_COLOCATION = 7  # likewise, the nodes that _class names
FIRST_USE = 8  # edges of every kind that leave this node, linked by NEXT_USE, in no meaningful order
USES = 9  # how many of those carry data
TENSOR = 10  # a Const's row of tensors, else NONE. Small values with the same encoding share one
DEVICE = 11  # a string
HINTS = 12  # a string: the encoded _output_shapes
REST = 13  # a string: encoded debug information and unknown fields
FED = 14  # not 0 if an output is fed: a bit for each port, of which LAST_FED_BIT stands for all later ones too
DEPTH = 15  # `Node.loop_depth`
RANK = 16  # `Node.position`, which has nothing to do with a tensor's rank
MARK = 17
VIA = 18  # the port by which the search that set MARK came
FORWARD = 19  # the node that took over its users
FORWARD_PORT = 20
NEXT_WORK = 21
ATTACHED = 22  # how often an edge has joined its list of uses, so that an index of them can tell that it is out of date
NODE_COLUMNS = 23
LAST_FED_BIT = 30

# FLAGS of a node
DEAD = 1  # it has been removed
KEPT = 2  # it is preserved: its name must stay
FETCHED = 4  # kept only for its results, so another op may compute them
ARGUMENT = 8  # it stands for a function's argument, as RESULT does for a result
RESULT = 16
SEALED = 32  # in a generic function, whose types and list lengths are not known
MALFORMED = 64  # its inputs do not fit its signature
OPAQUE = 128  # nothing may be assumed about its value, and it may not be replaced
GUARDED = 256  # it or something upstream has an effect, reads state, has a control input, or may not run
STALE = 512  # its values changed, so the shape hints downstream are void
QUEUED = 1024
MEETS_WRITE = 2048  # opaque because it reads, or gives, memory that another node overwrites
MUTABLE = 4096  # its output may be such memory
BEFORE_WRITE = 8192  # a node that overwrites memory depends on it
AFTER_WRITE = 16384  # it depends on one

# edges
SOURCE = 0  # the node at its start, as TARGET is the one at its end
PORT = 1  # the number of the source's output, or one of the values below
TARGET = 2
NEXT_USE = 3
PREVIOUS_USE = 4
NEXT = 5
PREVIOUS = 6
EDGE_COLUMNS = 7
LOOSE_NAME = PREVIOUS_USE  # if SOURCE is NONE, as in a colocation with a missing node: the string that names it

# PORT of an edge, where it is not an output's number
CONTROL = -1
COLOCATION = -2
ALL_PORTS = -3  # only for `Graph.replace_all`: each output takes over from the one of the same number
LABELLED = 1 << 30  # plus a string, such as "out:1": an output of an unknown op in a function

# forms
OP = 0  # a string
ENCODING = 1  # a string: the op field, then the attribute fields by name
OP_BYTES = 2  # the length of that op field
TRAITS = 3  # the bits below, which are not those of `Trait`
CANONICAL = 4  # the first form that means the same once defaults are filled in
OUTPUT_COUNT = 5  # like INPUT_COUNT, NONE where the signature is unknown
FIRST_OUTPUT_RUN = 6
INPUT_COUNT = 7
FIRST_INPUT_RUN = 8
OUTPUT_RUNS = 9  # how many runs its outputs are
FORM_COLUMNS = 10

# TRAITS of a form
PURE = 1  # its outputs depend on its inputs alone, and it does nothing else
HARMLESS = 2  # it may read state, but nobody can tell whether it ran
ENTRY = 4  # a placeholder or an argument
SWITCH = 8
MERGE = 16
ENTER = 32
EXIT = 64
NEXT_ITERATION = 128
ROUTES = 256  # any v1 control-flow op
CALLS = 512  # it names a function
REFERENCE = 1024  # it gives out a v1 variable's own memory
UNKNOWN = 2048  # it has no known signature
COMMUTATIVE = 4096
IN_PLACE = 8192  # it overwrites its first input
MERGEABLE = 16384  # two of it with the same inputs may become one
SPECIAL = 32768  # it has an attribute whose meaning optihost cannot vouch for
FALLIBLE = 65536  # pure, but raises for some inputs, so a control edge from it is a check
COMMUNICATES = 131072  # it exchanges data with a node on another device
WRITES = 262144  # it overwrites a v1 variable or a tensor
SHARES = 524288  # its output may be its input's memory
IGNORES_ELEMENTS = 1048576  # it never looks into its input's memory
OWN_GRADIENT = 2097152  # an attribute gives it another op's gradient, or it is a Reshape that is marked to stay

# runs
LABEL = 0  # a string: the argument's name in the signature
FIRST_INDEX = 1  # where the run starts within that argument
LENGTH = 2
DTYPE = 3
FIRST_PORT = 4  # where the run starts among the form's inputs or outputs
BY_LABEL = 5  # in the rows of one form's outputs: those rows, sorted by LABEL and FIRST_INDEX
RUN_COLUMNS = 6

# tensors
INLINE = 0  # a string: the encoded attribute. NONE for a large one, which stays where it is
OFFSET = 1  # where a large one starts in the graph's source; NONE if an optimizer made it
BYTES = 2  # its size in a file
TENSOR_COLUMNS = 3
INLINE_LIMIT = 256

# strings
START = 0
SIZE = 1
KIND = 2  # a scope for a node's name, else one of the kinds below
HASH = 3
OWNER = 4  # the node, form or tensor that it stands for
STRING_COLUMNS = 5
TEXT_KIND, FORM_KIND, TENSOR_KIND, FIELDS_KIND = -1, -2, -3, -4
EMPTY = 0  # the string without bytes

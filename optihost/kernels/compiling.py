"""Compiling a kernel with numba, into machine code that runs without it."""

import functools
import hashlib
import inspect
import itertools
import types
from collections.abc import Iterator
from typing import Any

import numba
import numpy as np
from llvmlite import binding
from numba.extending import intrinsic

from optihost.kernels.code_cache import helpers_of
from optihost.kernels.machine_code import Code, Kinds, TablesKind, target_machine

# Without reference counting, handing the tables from helper to helper is free, and the code needs no runtime.
_BARE = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_ENTRY = "optihost_entry"


def dispatcher_of(function: Any) -> Any:
    """An ordinary numba function, for a kernel that needs numba's runtime or takes other kinds of arguments."""
    return numba.njit(_with_compiled_helpers(function), nogil=True, no_cfunc_wrapper=True)


def machine_code_of(function: Any, kinds: Kinds) -> Code | None:
    """None if the kernel cannot stand alone."""
    try:
        kernel = numba.njit([tuple(map(_numba_type, kinds))], **_BARE)(_with_compiled_helpers(function))
    except numba.NumbaError:  # if it is wrong in any case, the dispatcher will say why
        return None
    returned = kernel.nopython_signatures[0].return_type
    is_tuple, results = isinstance(returned, numba.types.BaseTuple), _results(returned)
    if not all(isinstance(each, numba.types.Integer | numba.types.Boolean) for each in results):
        return None
    words = numba.types.CPointer(numba.int64)
    entry = numba.njit(numba.int64(words, words), **_BARE)(_entry(kernel))
    text = entry.inspect_llvm(entry.signatures[0])
    module = binding.parse_assembly(text)
    symbol = f"{_ENTRY}_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    for each in (*module.functions, *module.global_variables):
        if "numba.dynamic.globals" in each.name:  # an address in this process
            return None
        if each.is_declaration:
            if not each.name.startswith("llvm."):
                return None
        elif each.is_function and _ENTRY in each.name:
            each.name = symbol
        elif not each.name.startswith("llvm."):
            each.linkage = "internal"
    formats = ["?7x" if isinstance(each, numba.types.Boolean) else "q" if each.signed else "Q" for each in results]
    return Code(symbol, "".join(formats), is_tuple, target_machine().emit_object(module))


def _numba_type(kind: Any) -> Any:
    if isinstance(kind, TablesKind):
        return numba.types.BaseTuple.from_types([_numba_type(each) for each in kind.arrays], kind.tuple_class)
    if kind in (int, bool):
        return numba.int64 if kind is int else numba.boolean
    code, rank, is_writable = kind
    return numba.types.Array(numba.from_dtype(np.dtype(code)), rank, "C", readonly=not is_writable)


def _entry(kernel: Any) -> Any:
    """A function that makes the kernel's arguments of a frame, calls it, and stores what it returns."""
    wanted = kernel.nopython_signatures[0]

    def typed(_typing: Any, frame: Any, results: Any) -> Any:
        return numba.int64(frame, results), generate

    def generate(context: Any, builder: Any, _signature: Any, pointers: Any) -> Any:
        def places(pointer: Any) -> Iterator[Any]:
            return (builder.gep(pointer, [context.get_constant(numba.intp, index)]) for index in itertools.count())

        words = map(builder.load, places(pointers[0]))
        arguments = [_argument(context, builder, each, words) for each in wanted.args]
        returned = context.get_function(numba.typeof(kernel), wanted)(builder, arguments)
        is_tuple = isinstance(wanted.return_type, numba.types.BaseTuple)
        for index, (kind, place) in enumerate(zip(_results(wanted.return_type), places(pointers[1]), strict=False)):
            value = builder.extract_value(returned, index) if is_tuple else returned
            builder.store(context.cast(builder, value, kind, numba.int64), place)
        return context.get_constant(numba.int64, 0)

    call = intrinsic(typed)

    def optihost_entry(frame: Any, results: Any) -> Any:
        return call(frame, results)

    return optihost_entry


def _argument(context: Any, builder: Any, kind: Any, words: Iterator[Any]) -> Any:
    if isinstance(kind, numba.types.BaseTuple):
        return context.make_tuple(builder, kind, [_argument(context, builder, each, words) for each in kind])
    if not isinstance(kind, numba.types.Array):
        return context.cast(builder, next(words), numba.int64, kind)
    array = context.make_array(kind)(context, builder)
    data, shape = builder.inttoptr(next(words), array.data.type), [next(words) for _ in range(kind.ndim)]
    itemsize = context.get_constant(numba.intp, np.dtype(str(kind.dtype)).itemsize)
    strides = list(itertools.accumulate(reversed(shape), builder.mul, initial=itemsize))[-2::-1]
    context.populate_array(array, data=data, shape=shape, strides=strides, itemsize=itemsize, meminfo=None)
    return array._getvalue()


def _results(returned: Any) -> list[Any]:
    return (
        list(returned) if isinstance(returned, numba.types.BaseTuple) else [] if returned == numba.none else [returned]
    )


def _with_compiled_helpers(function: Any) -> types.FunctionType:
    """A copy of a function that sees compiled helpers in place of the interpreted ones."""
    scope = function.__globals__ | {name: _compile_helper(source) for name, source in helpers_of(function).items()}
    copy = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, function.__closure__)
    copy.__module__ = function.__module__
    return copy


@functools.cache
def _compile_helper(function: Any) -> Any:
    """A call of it widens its integers to int64, or numba would compile it again for each mix of widths and literals."""
    dispatcher = numba.njit(_with_compiled_helpers(function), forceinline=True, **_BARE)
    parameters = inspect.signature(function)

    def resolve(typing: Any, *arguments: Any, **keywords: Any) -> Any:
        bound = parameters.bind(*arguments, **keywords)
        bound.apply_defaults()
        given = [each if isinstance(each, numba.types.Type) else numba.typeof(each) for each in bound.args]
        wide = [numba.int64 if isinstance(each, numba.types.Integer) else numba.types.unliteral(each) for each in given]
        called = numba.typeof(dispatcher)
        signature = typing.resolve_function_type(called, tuple(wide), {})
        return signature, lambda context, builder, _, values: context.get_function(called, signature)(builder, values)

    first = inspect.Parameter("_typing", inspect.Parameter.POSITIONAL_ONLY)
    vars(resolve)["__signature__"] = parameters.replace(parameters=[first, *parameters.parameters.values()])
    resolve.__name__ = function.__name__
    return intrinsic(resolve)

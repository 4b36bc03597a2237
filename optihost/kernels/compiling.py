"""Compiling a kernel with numba, into machine code that runs without it.

numba would optimize each helper and make machine code of it, and again inside each caller. Here it only writes LLVM's
intermediate code, once for each helper. LLVM then optimizes a kernel with its helpers, once.
"""

import functools
import hashlib
import inspect
import itertools
import types
from collections.abc import Iterator
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import codegen, compiler, compiler_lock, registry
from numba.core.typing import templates
from numba.extending import intrinsic, lower_getattr_generic, models, register_model

from optihost.kernels.machine_code import Code, Kinds, TablesKind, target_machine
from optihost.kernels.sources import Source, helper_source

CannotCompile = numba.NumbaError
_WORD = ir.IntType(64)


def is_switched_off() -> bool:
    return bool(numba.config.DISABLE_JIT)


def dispatcher_of(source: Source) -> Any:
    """An ordinary numba function, for a kernel that needs numba's runtime or takes other kinds of arguments."""
    return numba.njit(_with_compiled_helpers(source), nogil=True, no_cfunc_wrapper=True)


def machine_code_of(source: Source, kinds: Kinds) -> Code | None:
    """None if the kernel cannot stand alone."""
    with compiler_lock.global_compiler_lock:
        try:
            lowered = _lower(source, tuple(map(_numba_type, kinds)))
        except numba.NumbaError:  # if it is wrong in any case, the dispatcher will say why
            return None
        returned = lowered.signature.return_type
        results = _results(returned)
        if not all(isinstance(each, numba.types.Integer | numba.types.Boolean) for each in results):
            return None
        module = binding.parse_assembly(str(_entry(lowered)))
        module.link_in(lowered.library._get_module_for_linking(), preserve=True)
    for each in (*module.functions, *module.global_variables):
        if not each.is_declaration and each.name != "entry" and not each.name.startswith("llvm."):
            each.linkage = "internal"
    if any("numba.dynamic.globals" in each.name for each in module.global_variables):  # an address in this process
        return None
    passes = binding.create_pass_builder(target_machine(), binding.create_pipeline_tuning_options(speed_level=2))
    passes.getModulePassManager().run(module, passes)
    needed = [each.name for each in (*module.functions, *module.global_variables) if each.is_declaration]
    if not all(name.startswith("llvm.") for name in needed):
        return None
    symbol = f"optihost_{source.function.__name__}_{hashlib.sha256(module.as_bitcode()).hexdigest()[:16]}"
    module.get_function("entry").name = symbol = symbol.encode("ascii", "ignore").decode()
    formats = "".join("?7x" if each == numba.boolean else "q" if each.signed else "Q" for each in results)
    is_tuple = isinstance(returned, numba.types.BaseTuple)
    return Code(symbol, f"({formats})" if is_tuple else formats, target_machine().emit_object(module))


class _Unoptimized(codegen.JITCodeLibrary):  # type: ignore[misc]
    """A function's intermediate code, linked with that of its helpers."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


@functools.cache
def _lower(source: Source, arguments: tuple[Any, ...]) -> Any:
    flags = compiler.Flags()
    flags.nrt = False  # without reference counting, the code needs no runtime
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    typing, target = registry.cpu_target.typing_context, registry.cpu_target.target_context
    library = _Unoptimized(target.codegen(), source.function.__name__)
    return compiler.compile_extra(typing, target, _with_compiled_helpers(source), arguments, None, flags, {}, library)


def _with_compiled_helpers(source: Source) -> types.FunctionType:
    """A copy of a function that sees compiled helpers in place of the interpreted ones."""

    def compiled(value: Any) -> Any:
        return _compiled_helper(found) if (found := helper_source(value)) else value

    function = source.function
    scope = function.__globals__ | {name: compiled(value) for name, value in source.values.items()}
    cells = tuple(types.CellType(compiled(value)) for value in source.enclosed.values())
    copy = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)
    copy.__module__ = function.__module__
    return copy


@functools.cache
def _compiled_helper(source: Source) -> Any:
    """A call of it widens its integers to int64, or numba would compile it again for each mix of widths and literals."""
    parameters = inspect.signature(source.function)

    def resolve(_typing: Any, *arguments: Any, **keywords: Any) -> Any:
        bound = parameters.bind(*arguments, **keywords)
        bound.apply_defaults()
        given = [each if isinstance(each, numba.types.Type) else numba.typeof(each) for each in bound.args]
        wide = [numba.int64 if isinstance(each, numba.types.Integer) else numba.types.unliteral(each) for each in given]
        lowered = _lower(source, tuple(wide))

        def call(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
            context.add_linking_libs([lowered.library])
            return context.call_internal(builder, lowered.fndesc, lowered.signature, values)

        return lowered.signature, call

    first = inspect.Parameter("_typing", inspect.Parameter.POSITIONAL_ONLY)
    vars(resolve)["__signature__"] = parameters.replace(parameters=[first, *parameters.parameters.values()])
    resolve.__name__ = source.function.__name__
    return intrinsic(resolve)


class _TablesType(numba.types.Type):  # type: ignore[misc]
    """A named tuple of arrays, as a pointer to its words in the frame. numba's tuple would be eighty arguments a call."""

    def __init__(self, kind: TablesKind) -> None:
        self.arrays = dict(zip(kind.tuple_class._fields, map(_numba_type, kind.arrays), strict=True))
        self.starts = dict(
            zip(self.arrays, itertools.accumulate(_widths(self.arrays.values()), initial=0), strict=False)
        )
        self._kind = repr(kind)
        super().__init__(kind.tuple_class.__name__)

    @property
    def key(self) -> str:
        return self._kind


@register_model(_TablesType)
class _TablesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: _TablesType) -> None:
        super().__init__(manager, kind, _WORD.as_pointer())


@templates.infer_getattr
class _TablesAttributes(templates.AttributeTemplate):  # type: ignore[misc]
    key = _TablesType

    def generic_resolve(self, tables: _TablesType, name: str) -> Any:
        return tables.arrays.get(name)


@lower_getattr_generic(_TablesType)  # type: ignore[untyped-decorator]
def _table(context: Any, builder: Any, tables: _TablesType, pointer: Any, name: str) -> Any:
    return _argument(context, builder, tables.arrays[name], builder.gep(pointer, [_WORD(tables.starts[name])]))


def _numba_type(kind: Any) -> Any:
    if isinstance(kind, TablesKind):
        return _TablesType(kind)
    if kind in (int, bool):
        return numba.int64 if kind is int else numba.boolean
    code, rank, is_writable = kind
    return numba.types.Array(numba.from_dtype(np.dtype(code)), rank, "C", readonly=not is_writable)


def _widths(kinds: Any) -> Iterator[int]:
    """How many words of the frame each argument takes."""
    for kind in kinds:
        yield sum(_widths(kind.arrays.values())) if isinstance(kind, _TablesType) else 1 + getattr(kind, "ndim", 0)


def _entry(lowered: Any) -> Any:
    """A module with `int entry(frame, results)`, which calls the kernel and returns 1 if that raised."""
    context, signature = lowered.target_context, lowered.signature
    module = context.create_module("entry")
    function = ir.Function(module, ir.FunctionType(ir.IntType(32), [_WORD.as_pointer()] * 2), "entry")
    builder, (frame, results) = ir.IRBuilder(function.append_basic_block()), function.args
    starts = itertools.accumulate(_widths(signature.args), initial=0)
    places = [builder.gep(frame, [_WORD(start)]) for start in starts]
    arguments = [_argument(context, builder, *each) for each in zip(signature.args, places, strict=False)]
    status, returned = context.call_internal_no_propagate(builder, lowered.fndesc, signature, arguments)
    is_tuple = isinstance(signature.return_type, numba.types.BaseTuple)
    for index, kind in enumerate(_results(signature.return_type)):
        value = builder.extract_value(returned, index) if is_tuple else returned
        builder.store(context.cast(builder, value, kind, numba.int64), builder.gep(results, [_WORD(index)]))
    builder.ret(builder.zext(status.is_error, ir.IntType(32)))
    return module


def _argument(context: Any, builder: Any, kind: Any, place: Any) -> Any:
    """The value whose words start at this place in the frame."""

    def word(index: int) -> Any:
        loaded = builder.load(builder.gep(place, [_WORD(index)]))
        loaded.set_metadata("invariant.load", builder.module.add_metadata([]))  # so that it may leave a loop
        return loaded

    if isinstance(kind, _TablesType):
        return place
    if not isinstance(kind, numba.types.Array):
        return builder.icmp_signed("!=", word(0), _WORD(0)) if kind == numba.boolean else word(0)
    array = context.make_array(kind)(context, builder)
    data, shape = builder.inttoptr(word(0), array.data.type), [word(1 + axis) for axis in range(kind.ndim)]
    itemsize = context.get_constant(numba.intp, np.dtype(str(kind.dtype)).itemsize)
    strides = list(itertools.accumulate(reversed(shape), builder.mul, initial=itemsize))[-2::-1]
    context.populate_array(array, data=data, shape=shape, strides=strides, itemsize=itemsize, meminfo=None)
    return array._getvalue()


def _results(returned: Any) -> list[Any]:
    if isinstance(returned, numba.types.BaseTuple):
        return list(returned)
    return [] if returned == numba.none else [returned]

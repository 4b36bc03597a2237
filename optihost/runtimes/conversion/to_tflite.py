"""Running TensorFlow's TFLite converter. This module is imported only in the worker."""

import re
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.lite.python import schema_py_generated as schema
from tensorflow.lite.python.convert_phase import ConverterError

from optihost.errors import InputError
from optihost.runtimes import Refusal, load_converted
from optihost.runtimes.conversion.as_saved import as_saved_model
from optihost.runtimes.conversion.requests import GraphRequest, SavedRequest
from optihost.runtimes.conversion.tflite import control_flow, fused_lstms, sines, small_weights
from optihost.runtimes.conversion.tflite.files import LiteFile
from optihost.runtimes.conversion.worker import gist


def convert(request: GraphRequest | SavedRequest, destination: str) -> bool:
    """Returns whether the result writes to a variable."""
    is_final = not request.will_be_quantized
    content = translate(request, in_8_bits=is_final and isinstance(request, GraphRequest) and request.has_ranges)
    model = schema.Model.GetRootAs(content)
    codes = {model.OperatorCodes(index).BuiltinCode() for index in range(model.OperatorCodesLength())}
    if schema.BuiltinOperator.HASHTABLE_FIND in codes and schema.BuiltinOperator.HASHTABLE_IMPORT not in codes:
        raise InputError("the converter leaves its lookup tables empty")
    has_fused_lstm = schema.BuiltinOperator.UNIDIRECTIONAL_SEQUENCE_LSTM in codes
    if request.options.fused_lstm and not has_fused_lstm:
        raise InputError(
            "--fused-lstm found no LSTM for that op. It needs every size pinned with --input-shape, "
            "the usual activations, states that start at zero, and no mask"
        )
    if has_fused_lstm and not (isinstance(request, GraphRequest) and request.may_keep_state):
        raise InputError(
            "the converter writes an LSTM that keeps its state from call to call. "
            "If you reset that yourself, add --fused-lstm"
        )
    write(content, request, Path(destination), is_final=is_final)
    return schema.BuiltinOperator.ASSIGN_VARIABLE in codes


def translate(request: GraphRequest | SavedRequest, *, in_8_bits: bool = False) -> bytes:
    """In 8 bits, the converter uses the model's ranges. If that has none, it scales rows in each request."""
    # Only from a SavedModel does the converter write a signature, and the code that fills tables and variables.
    saved, options = as_saved_model(request), request.options
    converter = tf.lite.TFLiteConverter.from_saved_model(saved.path, saved.signatures, set(saved.tags))
    if options.tensorflow_ops:
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS, tf.lite.OpsSet.SELECT_TF_OPS]
    if in_8_bits:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.inference_input_type = converter.inference_output_type = tf.as_dtype(
            options.integer_ends or "float32"
        )
    try:
        try:
            return bytes(converter.convert())
        except ConverterError as error:
            if not (options.tensorflow_ops and _is_about_lists(str(error))):
                raise
            converter._experimental_lower_tensor_list_ops = False
            return bytes(converter.convert())
    except ConverterError as error:
        raise InputError(_explain(str(error))) from None


def write(content: bytes, request: GraphRequest | SavedRequest, path: Path, *, is_final: bool = True) -> None:
    """Write what the converter or its quantizer has made, with all that was asked for. Raises InputError."""
    if isinstance(request, GraphRequest) and request.small_weights:
        content = small_weights.narrowed(content, request.small_weights)
    if isinstance(request, GraphRequest) and request.may_keep_state:
        content = fused_lstms.repaired(content)
    ordered = bytearray(control_flow.repaired(sines.repaired(content)))
    model = schema.Model.GetRootAs(ordered)
    signatures = {
        each.SignatureKey().decode(): each for each in map(model.SignatureDefs, range(model.SignatureDefsLength()))
    }
    for each in (request, *request.others):
        subgraph = model.Subgraphs(signatures[each.signature].SubgraphIndex())
        _put_in_order(signatures[each.signature], subgraph, each)
        if is_final and request.options.integer_ends:
            _check_integer_ends(signatures[each.signature], subgraph)
    if is_final and request.options.integer_ends:
        _check_no_end_is_missed(content)
    path.write_bytes(ordered)
    if not tensorflow_ops(content):
        try:
            load_converted(path)
        except Refusal as refusal:
            raise InputError(f"LiteRT does not load what the converter made of it: {refusal}") from None


def tensorflow_ops(content: bytes) -> list[str]:
    """Those that a file holds, for want of builtins."""
    model = schema.Model.GetRootAs(content)
    codes = (model.OperatorCodes(index).CustomCode() or b"" for index in range(model.OperatorCodesLength()))
    return [code.decode().removeprefix("Flex") for code in codes if code.startswith(b"Flex")]


def _ends(signature: Any) -> list[dict[str, int]]:
    """The tensor of each input's key, and of each output's."""
    sides = ((signature.Inputs, signature.InputsLength()), (signature.Outputs, signature.OutputsLength()))
    return [{each.Name().decode(): each.TensorIndex() for each in map(entry, range(count))} for entry, count in sides]


def _put_in_order(signature: Any, subgraph: Any, request: GraphRequest | SavedRequest) -> None:
    """Apps address tensors by position, and the converter lists them in no order. The signature is not affected."""
    places = subgraph.InputsAsNumpy(), subgraph.OutputsAsNumpy()
    for keys, tensors, by_key in zip((request.inputs, request.outputs), places, _ends(signature), strict=True):
        if by_key.keys() != set(keys):
            raise InputError(f"the converter gives it the tensors {sorted(by_key)}, in place of {sorted(keys)}")
        if keys:
            tensors[:] = [by_key[key] for key in keys]  # a view of the bytes


def _check_integer_ends(signature: Any, subgraph: Any) -> None:
    for key, index in (pair for side in _ends(signature) for pair in side.items()):
        if subgraph.Tensors(index).Type() == schema.TensorType.FLOAT32:
            raise InputError(f"{key!r} is not computed with in 8 bits, so --integer-ends cannot make it an integer")


def _check_no_end_is_missed(content: bytes) -> None:
    """The converter deletes the float of each end, even if an op still reads that."""
    for each in LiteFile(content).operators():
        needed = each.inputs[:2] if "CONV" in each.op or each.op == "FULLY_CONNECTED" else each.inputs
        if "LSTM" not in each.op and None in needed:
            raise InputError(f"{each.op} reads an input or an output as floats, so --integer-ends cannot replace that")


def _is_about_lists(message: str) -> bool:
    return "TensorList" in message and ("static" in message or "element_shape" in message)


def _explain(message: str) -> str:
    if ops := re.findall(r"(?m)^(?:TF Select|Custom) ops: (.*)", message):
        return f"TFLite has no builtin for {', '.join(ops)}"
    if _is_about_lists(message):
        return "the TFLite converter needs static shapes inside a loop"
    errors = re.findall(r"error: (?:loc\(.*\): )?(.*)", message)
    return f"the TFLite converter says: {gist(errors[0] if errors else message)}"

"""Running TensorFlow's TFLite converter. This module is imported only in the worker."""

import re
from pathlib import Path

import tensorflow as tf
from tensorflow.lite.python import schema_py_generated as schema
from tensorflow.lite.python.convert_phase import ConverterError

from optihost.errors import InputError
from optihost.hooks import Role
from optihost.pipeline.plugins import flag_for
from optihost.runtimes import Refusal, load_converted
from optihost.runtimes.conversion.as_saved import as_saved_model
from optihost.runtimes.conversion.requests import GraphRequest, SavedRequest
from optihost.runtimes.conversion.worker import gist


def convert(request: GraphRequest | SavedRequest, destination: str) -> bool:
    """Returns whether the result writes to a variable."""
    # Only from a SavedModel does the converter write a signature, and the code that fills tables and variables.
    saved = as_saved_model(request)
    converter = tf.lite.TFLiteConverter.from_saved_model(saved.path, [saved.signature], set(saved.tags))
    if isinstance(request, GraphRequest) and request.is_calibrated:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    try:
        content = converter.convert()
    except ConverterError as error:
        raise InputError(_explain(str(error))) from None
    Path(destination).write_bytes(_in_order(content, saved))
    try:
        load_converted(destination)
    except Refusal as refusal:
        raise InputError(f"LiteRT does not load what the converter made of it: {refusal}") from None
    model = schema.Model.GetRootAs(content)
    codes = {model.OperatorCodes(index).BuiltinCode() for index in range(model.OperatorCodesLength())}
    if schema.BuiltinOperator.HASHTABLE_FIND in codes and schema.BuiltinOperator.HASHTABLE_IMPORT not in codes:
        raise InputError("the converter leaves its lookup tables empty")
    if schema.BuiltinOperator.UNIDIRECTIONAL_SEQUENCE_LSTM in codes and not (
        isinstance(request, GraphRequest) and request.may_keep_state
    ):
        raise InputError(
            "the converter writes an LSTM that keeps its state from call to call. "
            f"If you reset that yourself, add {flag_for(Role.KEEPS_STATE)}"
        )
    return schema.BuiltinOperator.ASSIGN_VARIABLE in codes


def _in_order(content: bytes, request: SavedRequest) -> bytearray:
    """Apps address tensors by position, and the converter lists them in no order. The signature is not affected."""
    ordered = bytearray(content)
    model = schema.Model.GetRootAs(ordered)
    signature = model.SignatureDefs(0)
    subgraph = model.Subgraphs(signature.SubgraphIndex())
    for keys, tensors, entries in (
        (request.inputs, subgraph.InputsAsNumpy(), map(signature.Inputs, range(signature.InputsLength()))),
        (request.outputs, subgraph.OutputsAsNumpy(), map(signature.Outputs, range(signature.OutputsLength()))),
    ):
        by_key = {entry.Name().decode(): entry.TensorIndex() for entry in entries}
        if by_key.keys() != set(keys):
            raise InputError(f"the converter gives it the tensors {sorted(by_key)}, in place of {sorted(keys)}")
        if keys:
            tensors[:] = [by_key[key] for key in keys]  # a view of the bytes
    return ordered


def _explain(message: str) -> str:
    if ops := re.findall(r"(?m)^(?:TF Select|Custom) ops: (.*)", message):
        return f"TFLite has no builtin for {', '.join(ops)}"
    if "TensorList" in message and ("static" in message or "element_shape" in message):
        return "the TFLite converter needs static shapes inside a loop"
    errors = re.findall(r"error: (?:loc\(.*\): )?(.*)", message)
    return f"the TFLite converter says: {gist(errors[0] if errors else message)}"

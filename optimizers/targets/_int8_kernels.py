"""Writes layers with oneDNN's 8-bit convolution, the one integer kernel of TensorFlow that is fast on every x86 processor.

The kernel knows no zero point. So a tensor is kept as bytes that count up from the low end of its range, and that end is
carried in the biases before and after it. Between two such layers no float is computed.
"""

import dataclasses
import math
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from optihost import Array, Builder, DType, Graph, Item, Node, ShapeAttr, Value, closure

from ..reading.operands import shape_attr
from ._int8_layers import CLIPS, Coding, Survey, layer_nodes, marked, scales_rows
from ._onednn_layers import Layer, right_when_empty

_UNSIGNED = Coding(1.0, 128)
"""How a row is stored once it has been scaled to lie between -127 and 127."""
_WINDOW = ("strides", "padding", "explicit_paddings")
_LEAST_SPAN = 0.05
"""TensorFlow's quantizer may widen a range that is narrower."""


class _Bytes(NamedTuple):
    value: Value
    """Of uint8."""
    coding: Coding


@dataclasses.dataclass
class _Planned:
    layer: Layer
    given: Coding | None
    """That of its input. None if each row is scaled in the request."""
    result: Coding | None
    mean: Array | None
    sizes: list[int] | None
    """Those of one example's result, if they are known."""
    gives_bytes: bool = False


class Rewriter:
    def __init__(self, survey: Survey, graph: Graph, item: Item, chosen: Collection[str]) -> None:
        self._survey, self._graph = survey, graph
        self._planned: dict[Value, _Planned] = {}
        """By the result of each layer, in the order in which they run."""
        self._copies: dict[Value, tuple[Node, Value]] = {}
        """For each value that can be computed on bytes, its node and that node's input as they were."""
        self._floats: dict[Value, Value] = {}
        """What has replaced each layer's result."""
        self._bytes: dict[Value, _Bytes] = {}
        self._shapes: dict[Value, ShapeAttr] = {}
        """Those of the convolutions' inputs, before any kernel hides them."""
        self._rows: dict[tuple[Any, ...], tuple[Value, Value]] = {}
        nodes = [node for name, node in layer_nodes(graph, item).items() if name in chosen]
        self._lookups = [node for node in nodes if node.op == "GatherV2"]
        for node in nodes:
            if node.op != "GatherV2":
                self._plan(node)

    def run(self) -> None:
        rewritten = []
        for result, planned in self._planned.items():
            known, rows = dict(self._bytes), dict(self._rows)
            with self._graph.edit("int8_layer", result.node) as edit:
                self._floats[result] = self._build(edit.build, result, planned)
                edit.replace(result.node, self._floats[result])
            if edit.done:
                rewritten.append(result)
            else:
                self._bytes, self._rows = known, rows
        for result in rewritten:
            if self._planned[result].gives_bytes:
                _drop_if_unread(self._float(result).node, self._bytes[result].value.node)
        for node in self._lookups:
            _look_up_bytes(node)

    def _plan(self, node: Node) -> None:
        layer = Layer.at(node, True, (*CLIPS, "Add"))
        assert layer is not None
        if layer.residual and not self._may_add(layer):
            layer = Layer.at(node, True, CLIPS)
            assert layer is not None
        given = None if scales_rows(layer) else self._survey.coding(layer.x)
        result = self._survey.coding(layer.root.output) if given and set(layer.steps) <= {*CLIPS, "Add"} else None
        sizes = [size for size in (node.output.shape or ())[1:] if isinstance(size, int) and size > 0]
        known = sizes if len(sizes) == 3 else None
        planned = _Planned(layer, given, result, self._survey.mean(layer), known, layer.residual is not None)
        if not layer.is_product and layer.x.shape:
            self._shapes[layer.x] = shape_attr(layer.x)
        if given and (own := _mark_after(layer)):
            layer.root, planned.result, planned.gives_bytes = layer.root.users[0], own, True
        for value in filter(None, (given and layer.x, layer.residual)):
            if (earlier := self._planned.get(self._source(value))) and earlier.result:
                earlier.gives_bytes = True
        self._planned[layer.root.output] = planned

    def _source(self, value: Value) -> Value:
        """The value before any ops that only move or choose elements."""
        while value not in self._planned and _copies_elements(value.node):
            self._copies[value] = value.node, value.node.inputs[0]
            value = value.node.inputs[0]
        return value

    def _may_add(self, layer: Layer) -> bool:
        """Whether the kernel can add the residual, which an earlier layer must leave as bytes."""
        earlier = self._planned.get(self._source(layer.residual)) if layer.residual and not layer.is_product else None
        return bool(earlier and earlier.result and self._survey.coding(layer.root.output))

    def _float(self, value: Value) -> Value:
        new = self._floats.get(value)
        return new if new is not None and new.node.is_alive else value

    def _known(self, build: Builder, value: Value) -> _Bytes | None:
        """A value as bytes, if an earlier layer has left it or its source so."""
        if value in self._bytes and self._bytes[value].value.node.is_alive:
            return self._bytes[value]
        if value not in self._copies or (source := self._known(build, self._copies[value][1])) is None:
            return None
        self._bytes[value] = _Bytes(_copy_on_bytes(build, self._copies[value][0], source), source.coding)
        return self._bytes[value]

    def _as_bytes(self, build: Builder, value: Value, coding: Coding) -> _Bytes:
        if (found := self._known(build, value)) is None:
            x = _quantized(build, self._float(value), coding)
            if value in self._shapes:
                # Only a SavedModel has guards. The kernel writes past the end of a summand of another size.
                x = build.EnsureShape(x, shape=self._shapes[value])
            found = self._bytes[value] = _Bytes(x, coding)
        return found

    def _build(self, build: Builder, result: Value, planned: _Planned) -> Value:
        layer = planned.layer
        kernel = _Kernel(planned)
        if planned.given is None:
            return self._with_scaled_rows(build, layer, kernel)
        x, given = self._as_bytes(build, layer.x, planned.given)
        whole = layer.ordered(build, x)
        attrs: dict[str, Any] = {name: value for name, value in layer.attrs.items() if name in _WINDOW}
        if layer.is_product:
            x = build.Reshape(whole, [1, 1, -1, kernel.depth])
        elif given.zero and (padded := _padded(build, x, given.zero, kernel.levels.shape[:2], attrs)):
            x, attrs = padded, {"strides": attrs["strides"], "padding": "VALID"}
        if planned.gives_bytes and (coding := planned.result):
            residual = layer.residual
            summand = self._as_bytes(build, residual, self._coding_of(residual)) if residual else None
            y = layer.shaped(build, kernel.to_bytes(build, _Bytes(x, given), coding, summand, attrs), whole)
            self._bytes[result] = _Bytes(y, coding)
            y = build.Mul(build.Cast(y, DstT=DType.float32), coding.step)
            return build.AddV2(y, coding.low) if coding.zero else y
        bias = kernel.bias + kernel.shift
        has_room = kernel.has_room_for(bias, given)
        is_clipped = has_room and layer.steps == ("Relu",)
        sums, unit = kernel.to_sums(build, _Bytes(x, given), bias * has_room, is_clipped, attrs)
        y = build.Mul(sums, unit)
        y = layer.shaped(build, y if has_room else build.BiasAdd(y, bias.astype(np.float32)), whole)
        return y if is_clipped else _activated(build, layer, y)

    def _coding_of(self, residual: Value) -> Coding:
        source = residual
        while source not in self._planned:
            source = self._copies[source][1]
        coding = self._planned[source].result
        assert coding is not None
        return coding

    def _with_scaled_rows(self, build: Builder, layer: Layer, kernel: "_Kernel") -> Value:
        """Each row has a range of its own. The kernel's ranges stay constant, since it compiles anew for each."""
        whole = layer.ordered(build, self._float(layer.x))
        key = (layer.x, tuple(layer.order), kernel.depth)
        if key not in self._rows or not self._rows[key][0].node.is_alive:
            rows = build.Reshape(whole, [-1, kernel.depth])
            largest = build.Maximum(build.Max(build.Abs(rows), 1, keep_dims=True), 1e-30)
            # The cast rounds down.
            levels = build.AddV2(build.Mul(rows, build.RealDiv(127.0, largest)), _UNSIGNED.zero + 0.5)
            self._rows[key] = build.Reshape(build.Cast(levels, DstT=DType.uint8), [1, 1, -1, kernel.depth]), largest
        x, largest = self._rows[key]
        sums, unit = kernel.to_sums(build, _Bytes(x, _UNSIGNED), 127 * kernel.shift, False, {})
        y = build.BiasAdd(build.Mul(sums, build.Mul(largest, unit / 127)), kernel.bias.astype(np.float32))
        return _activated(build, layer, layer.shaped(build, y, whole))


def _mark_after(layer: Layer) -> Coding | None:
    """The model's own rounding of the layer's result, if its ends also do the work of the layer's activation."""
    root = layer.root
    own = marked(root.users[0]) if root.use_count == 1 and root.users and not root.output.is_fetched else None
    if own is None or not set(layer.steps) <= {*CLIPS, "Add"} or (own.zero and set(CLIPS) & set(layer.steps)):
        return None
    return None if "Relu6" in layer.steps and own.span > 6 + own.step else own


def _copies_elements(node: Node) -> bool:
    if not node.is_pure or node.control_inputs or any(each.constant is None for each in node.inputs[1:]):
        return False
    if node.op == "MaxPool":
        return bool(node.attrs["data_format"] == "NHWC" and node.attrs["padding"] != "EXPLICIT")
    return node.op in ("Pad", "GatherV2")


def _drop_if_unread(floats: Node, source: Node) -> None:
    """The editor keeps a control edge from a float that a later layer no longer reads, and it would still be computed."""
    if floats.is_alive and source.is_alive and not floats.output.users and not floats.is_preserved:
        with floats.graph.edit("int8_layer", floats) as edit:
            edit.move_control_users({floats: source})
            edit.remove(closure([floats], lambda node: (each.node for each in node.inputs if each.node != source)))


def _copy_on_bytes(build: Builder, node: Node, source: _Bytes) -> Value:
    others = [each.constant for each in node.inputs[1:]]
    if node.op == "Pad":
        return build.PadV2(source.value, others[0], np.uint8(source.coding.zero))
    attrs = {name: node.attrs[name] for name in ("ksize", "strides", "padding", "batch_dims") if name in node.attrs}
    return build.node(node.op, source.value, *others, **attrs).output


def _bitcast(build: Builder, value: Value, dtype: DType) -> Value:
    if value.node.op == "Bitcast" and value.node.inputs[0].dtype is dtype:
        return value.node.inputs[0]
    return build.Bitcast(value, type=dtype)


def _quantized(build: Builder, x: Value, coding: Coding) -> Value:
    x = x.node.inputs[0] if marked(x.node) == coding else x
    x, span = build.AddV2(x, -coding.low) if coding.zero else x, coding.span
    if span < _LEAST_SPAN:
        x, span = build.Mul(x, 1 / span), 1.0
    attrs: dict[str, Any] = {"T": DType.quint8, "round_mode": "HALF_TO_EVEN", "_kernel": "QuantizedMklOp"}
    return _bitcast(build, build.node("_MklQuantizeV2", x, 0.0, span, **attrs).outputs[0], DType.uint8)


def _padded(build: Builder, x: Value, zero: int, window: tuple[int, ...], attrs: dict[str, Any]) -> Value | None:
    """The kernel would pad with the low end of the range. None if it pads nothing."""
    if attrs["padding"] == "VALID" or (attrs["padding"] == "SAME" and max(window) == 1):
        return None
    if attrs["padding"] == "EXPLICIT":
        return build.PadV2(x, np.reshape(attrs["explicit_paddings"], (4, 2)).tolist(), np.uint8(zero))
    reach = [0, window[0] - 1, window[1] - 1, 0]
    if max(attrs["strides"]) == 1:
        return build.PadV2(x, [[each // 2, each - each // 2] for each in reach], np.uint8(zero))
    total = build.Maximum(build.Sub(reach, build.FloorMod(build.Sub(build.Shape(x), 1), list(attrs["strides"]))), 0)
    return build.PadV2(x, build.FloorDiv(build.AddV2(build.ExpandDims(total, 1), [0, 1]), 2), np.uint8(zero))


def _activated(build: Builder, layer: Layer, y: Value) -> Value:
    for step in layer.steps:
        attrs = {"alpha": layer.attrs["leakyrelu_alpha"]} if step == "LeakyRelu" else {}
        y = build.node(step, y, **attrs).output
    return y


class _Kernel:
    """A layer's weights in 8 bits, with a step for each output channel."""

    def __init__(self, planned: _Planned) -> None:
        layer, mean, self._sizes = planned.layer, planned.mean, planned.sizes
        exact = layer.weights.constant if isinstance(layer.weights, Value) else layer.weights
        assert exact is not None
        self._layer, self._width = layer, math.prod(layer.units)
        if layer.is_product:
            exact = (exact.T if layer.attrs.get("transpose_b") else exact)[None, None]
        self.depth = exact.shape[2]
        matrix = exact.reshape(-1, self._width)
        self._steps = _steps(matrix, is_paired=not layer.is_depthwise, is_even=self.depth % 2 == 0)
        levels = np.rint(matrix / self._steps)
        self.levels = levels.astype(np.int8).reshape(exact.shape)
        self._totals = levels.sum(0, np.float64) * self._steps
        self.bias = np.zeros(self._width) if layer.bias is None else layer.bias.ravel().astype(np.float64)
        self.shift = np.zeros(self._width)
        """Rounding the weights shifts each channel's mean, and this shifts it back."""
        if mean is not None:
            lost = (matrix - levels * self._steps).reshape(-1, *exact.shape[2:]).sum(0)
            self.shift += mean * lost[:, 0] if layer.is_depthwise else mean @ lost

    def has_room_for(self, bias: Array, given: Coding) -> bool:
        """Whether sums of 32 bits can hold it. Their unit is tiny if the weights are, as after a norm that starts at 0."""
        room = 2**31 - 255 * 127 * (self.levels.size // self._width)
        return bool(np.abs(bias).max() < room * given.step * float(self._steps.max()))

    def to_bytes(
        self, build: Builder, x: _Bytes, coding: Coding, summand: _Bytes | None, attrs: dict[str, Any]
    ) -> Value:
        """The ends of the range do the work of a Relu or a Relu6."""
        bias = self.bias + self.shift - coding.low + (summand.coding.low if summand else 0)
        steps = ["Sum", "Relu", "Requantize"] if summand else ["Relu", "Requantize"]
        spans = [*([summand.coding.span] if summand else []), coding.span]
        # The kernel writes its result over the summand, and ends the process if anything else still holds that.
        copies = [build.DeepCopy(summand.value)] if summand else []
        y = self._call(build, x, bias, copies, spans, steps, attrs)
        return _bitcast(build, y, DType.uint8)

    def to_sums(
        self, build: Builder, x: _Bytes, bias: Array, is_clipped: bool, attrs: dict[str, Any]
    ) -> tuple[Value, float]:
        """The result as whole floats, and what each unit of them stands for."""
        y = self._call(build, x, bias, [], [], ["Relu"] if is_clipped else [], attrs)
        return build.Cast(_bitcast(build, y, DType.int32), DstT=DType.float32), x.coding.step * float(self._steps.max())

    def _call(
        self,
        build: Builder,
        x: _Bytes,
        bias: Array,
        summands: list[Value],
        spans: list[float],
        steps: list[str],
        attrs: dict[str, Any],
    ) -> Value:
        result, limits = DType.quint8 if spans else DType.qint32, build.constant(127 * self._steps)
        inputs = [
            _bitcast(build, x.value, DType.quint8),
            _bitcast(build, build.constant(self.levels), DType.qint8),
            build.constant((bias + x.coding.low * self._totals).astype(np.float32)),
            *(_bitcast(build, each, DType.quint8) for each in summands),
            *(build.constant(np.float32(end)) for end in (0, x.coding.span)),
            *(limits, limits),  # only their magnitude counts
            *(build.constant(np.float32(end)) for span in spans for end in (0, span)),
        ]
        types: dict[str, Any] = {"Tinput": DType.quint8, "Tbias": DType.float32, "Tsummand": result, "out_type": result}
        y = build.node(
            "_FusedQuantizedDepthwiseConv2D" if self._layer.is_depthwise else "_FusedQuantizedConv2D",
            [],
            inputs,
            Thost_outputs=[result, DType.float32, DType.float32],
            fused_ops=["BiasAdd", *steps],
            **types,
            **(attrs or {"strides": [1, 1, 1, 1], "padding": "VALID"}),
        ).outputs[0]
        if self._layer.is_product:
            return build.Reshape(y, [-1, self._width])
        if self._sizes is None:
            return right_when_empty(build, y)
        # The same repair as that, with no arithmetic in each request.
        return build.node("Reshape", y, [-1, *self._sizes], _grappler_do_not_remove=True).output


def _steps(matrix: Array, *, is_paired: bool, is_even: bool) -> Array:
    """Without VNNI, a processor adds the products of two neighbouring channels in 16 bits.

    That cannot overflow while two such weights add up to at most 128. If one of them is negative, it is 127 times 255
    at most. Rounding each weight may add a half.
    """
    largest = np.abs(matrix).max(0)
    if is_paired:
        largest = np.maximum(largest, np.abs(matrix[::2] + matrix[1::2]).max(0)) if is_even else 2 * largest
    return np.asarray(np.maximum(largest, max(1e-6 * float(largest.max()), 1e-20)) / 127, np.float32)


def _look_up_bytes(node: Node) -> None:
    """An embedding is stored with a step for each row. Only the rows that a request needs become floats."""
    table, indices, axis = node.inputs[0].constant, *node.inputs[1:]
    assert table is not None
    steps = np.maximum(np.abs(table).max(1, keepdims=True), np.float32(1e-30)) / np.float32(127)
    with node.graph.edit("int8_layer", node) as edit:
        build = edit.build
        rows = build.Cast(build.GatherV2(np.rint(table / steps).astype(np.int8), indices, axis), DstT=DType.float32)
        edit.replace(node, build.Mul(rows, build.GatherV2(steps, indices, axis)))

"""The ops whose answer without XLA is known to be XLA's, but for rounding and what `_xla_ranges` repairs.

Many others differ on finite inputs: the signs of an Svd, the random numbers of a seed, a suppression at its threshold, a
search in an unsorted list, the zero point of a learned range. So an op is listed only once the two have been compared.
"""

from optihost import DType, Node, Trait, Value

_FAMILIES = (
    Trait.ELEMENTWISE
    | Trait.BINARY
    | Trait.LINEAR
    | Trait.TRANSPOSED_CONVOLUTION
    | Trait.POOL
    | Trait.BATCH_NORM
    | Trait.REDUCTION
    | Trait.MOVES_DATA
    | Trait.TRANSPOSE
    | Trait.SELECT
    | Trait.MEASURES
    | Trait.DEBUG
    | Trait.ROUTES
    | Trait.VARIABLE
    | Trait.PLACEHOLDER
)
_OTHERS = frozenset(
    """
    _Arg _Retval Const NoOp Assert PrintV2 EnsureShape PlaceholderWithDefault Bitcast Fill Range LinSpace BroadcastArgs
    ReadVariableOp AssignVariableOp AssignAddVariableOp AssignSubVariableOp VariableShape DisableCopyOnRead ResourceGather
    ArgMax ArgMin TopKV2 InTopKV2 Where Unique UniqueV2 OneHot DenseBincount InvertPermutation ListDiff ClipByValue
    Cumsum Cumprod CumulativeLogsumexp Softmax LogSoftmax SoftmaxCrossEntropyWithLogits
    SparseSoftmaxCrossEntropyWithLogits LRN Conv ExtractImagePatches ResizeBilinear ResizeNearestNeighbor RGBToHSV HSVToRGB
    AdjustContrastv2 FakeQuantWithMinMaxArgs
    QuantizeAndDequantizeV2 QuantizeAndDequantizeV4 Diag DiagPart MatrixDiagV3 MatrixDiagPartV3 MatrixSetDiagV3
    MatrixBandPart Cross Cholesky MatrixInverse MatrixSolve MatrixTriangularSolve
    FFT FFT2D IFFT IFFT2D RFFT RFFT2D IRFFT IRFFT2D
    ScatterNd TensorScatterUpdate TensorScatterAdd TensorScatterSub TensorScatterMax TensorScatterMin
    UnsortedSegmentSum UnsortedSegmentProd UnsortedSegmentMax UnsortedSegmentMin
    TensorListReserve TensorListFromTensor TensorListGetItem TensorListSetItem TensorListStack TensorListLength
    RandomUniform RandomUniformInt RandomStandardNormal TruncatedNormal RandomShuffle Multinomial
    """.split()  # noqa: SIM905
)
"""The last ones draw other numbers, but from the same distribution, and XLA heeds no seed of theirs."""


def answers_alike(node: Node) -> bool:
    if any(value.dtype is DType.string for value in (*node.inputs, *node.outputs)):
        return True  # XLA has no strings, so even a `jit_scope` leaves this to the kernel
    if node.op in ("LeftShift", "RightShift"):  # XLA shifts all bits out, where a kernel clamps the distance
        return _is_below(node.inputs[1], 8 * node.output.dtype.numpy.itemsize)
    if node.op == "Pow" and node.output.dtype.is_integer:  # XLA reads six bits of the exponent
        return _is_below(node.inputs[1], 64)
    if node.op == "OneHot" and node.inputs[0].dtype.numpy.itemsize == 1:  # XLA counts the places in the indices' type
        return _is_below(node.inputs[1], 257 if node.inputs[0].dtype is DType.uint8 else 129)
    if node.op == "ResizeNearestNeighbor":  # XLA takes integers through float32
        return not node.output.dtype.is_integer or node.output.dtype.numpy.itemsize <= 2
    if node.op == "Range" and node.output.dtype.is_float:  # with a step such as 0.1, rounding decides the length
        step = node.inputs[2].constant
        return step is not None and bool((step.astype(float) * 1024 % 1 == 0).all())
    if node.op in ("LowerBound", "UpperBound"):  # XLA counts, where a kernel bisects
        rows = node.inputs[0].constant
        return rows is not None and bool((rows[..., 1:] >= rows[..., :-1]).all())
    if node.op == "TensorListSetItem":  # XLA overwrites the last item, where a kernel makes the list longer
        return not node.attrs.get("resize_if_index_out_of_bounds")
    return node.op in _OTHERS or node.has(_FAMILIES)


def _is_below(value: Value, limit: int) -> bool:
    numbers = value.constant
    return numbers is not None and bool(((numbers >= 0) & (numbers < limit)).all())

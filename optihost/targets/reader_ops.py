"""What the converters make of TensorFlow's ops. Written by scripts/make_converter_ops.py."""

ONNX_ACCEPTS = """
    Abs Acos Acosh Add AddN AddV2 AdjustContrastv2 AdjustHue AdjustSaturation All Any ArgMax ArgMin AsString Asin
    Asinh Atan Atan2 Atanh AvgPool AvgPool3D BatchMatMul BatchMatMulV2 BatchMatMulV3 BatchToSpaceND BiasAdd
    BiasAddV1 Bincount BitwiseAnd BitwiseOr BitwiseXor BroadcastTo CTCGreedyDecoder Cast Ceil CheckNumerics
    ClipByValue CombinedNonMaxSuppression ComplexAbs Concat ConcatV2 Const Conv2D Conv2DBackpropInput Conv3D
    Conv3DBackpropInputV2 Cos Cosh CropAndResize CudnnRNN Cumprod Cumsum DenseBincount DenseToDenseSetOperation
    DepthToSpace DepthwiseConv2dNative Div DivNoNan DynamicPartition DynamicStitch Einsum Elu EnsureShape Equal Erf
    Exp ExpandDims ExtractImagePatches FFT FIFOQueueV2 FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars Fill Floor
    FloorDiv FloorMod FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3 Gather GatherNd GatherV2 Greater GreaterEqual
    HashTableV2 Identity IdentityN If Invert InvertPermutation IsFinite IsInf IsNan IteratorGetNext IteratorV2 LRN
    LSTMBlockCell LeakyRelu LeftShift Less LessEqual Log LogSoftmax LogicalAnd LogicalNot LogicalOr
    LookupTableFindV2 LookupTableSizeV2 MatMul MatrixBandPart MatrixDeterminant MatrixDiag MatrixDiagPart
    MatrixDiagPartV2 MatrixDiagPartV3 MatrixDiagV2 MatrixDiagV3 MatrixSetDiag MatrixSetDiagV3 Max MaxPool MaxPool3D
    MaxPoolV2 MaxPoolWithArgmax Maximum Mean Merge Min Minimum MirrorPad Mul Multinomial Neg NoOp
    NonMaxSuppressionV2 NonMaxSuppressionV3 NonMaxSuppressionV4 NonMaxSuppressionV5 NotEqual OneHot OnesLike Pack
    Pad PadV2 ParallelDynamicStitch PartitionedCall Placeholder PlaceholderV2 PlaceholderWithDefault Pow Prod
    QuantizeAndDequantizeV2 QuantizeAndDequantizeV3 QuantizeAndDequantizeV4 QueueDequeueManyV2 QueueDequeueUpToV2
    QueueDequeueV2 RFFT RFFT2D RaggedGather RaggedRange RaggedTensorFromVariant RaggedTensorToSparse
    RaggedTensorToTensor RaggedTensorToVariant RandomShuffle RandomStandardNormal RandomUniform RandomUniformInt
    Range ReadVariableOp RealDiv Reciprocal Relu Relu6 Reshape ResizeArea ResizeBicubic ResizeBilinear
    ResizeNearestNeighbor ResourceGather ResourceGatherNd ReverseSequence ReverseV2 RightShift Rint Roll Round Rsqrt
    SampleDistortedBoundingBox SampleDistortedBoundingBoxV2 ScatterNd SegmentMax SegmentMean SegmentMin SegmentProd
    SegmentSum Select SelectV2 Selu Shape Sigmoid Sign Sin Sinh Size Slice Softmax SoftmaxCrossEntropyWithLogits
    Softplus Softsign SpaceToBatchND SpaceToDepth SparseFillEmptyRows SparseReshape SparseSegmentMean
    SparseSegmentMeanWithNumSegments SparseSegmentSqrtN SparseSegmentSqrtNWithNumSegments SparseSegmentSum
    SparseSegmentSumWithNumSegments SparseSoftmaxCrossEntropyWithLogits SparseToDense Split SplitV Sqrt Square
    SquaredDifference Squeeze StatefulPartitionedCall StatelessIf StatelessWhile StopGradient StridedSlice
    StringToNumber Sub Sum Switch Tan Tanh TensorListFromTensor TensorListGetItem TensorListLength TensorListReserve
    TensorListResize TensorListSetItem TensorListStack TensorScatterAdd TensorScatterMax TensorScatterMin
    TensorScatterSub TensorScatterUpdate Tile TopKV2 Transpose TruncateDiv Unique UniqueWithCounts Unpack
    UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd UnsortedSegmentSum VarHandleOp Variable VariableV2
    Where While ZerosLike
"""
"""The ops that tf2onnx 1.17.0 can convert."""

TFLITE_REJECTS = """
    AccumulateNV2 Acos Acosh AdjustContrastv2 AdjustHue AdjustSaturation AllToAll Angle ApproximateEqual AsString
    Asin Asinh Atan Atanh AudioSpectrogram AvgPool3D BandedTriangularSolve Batch BesselI0 BesselI0e BesselI1
    BesselI1e BesselJ0 BesselJ1 BesselK0 BesselK0e BesselK1 BesselK1e BesselY0 BesselY1 Betainc CTCBeamSearchDecoder
    CTCGreedyDecoder CheckNumericsV2 CheckPinned Cholesky Complex Conj ConjugateTranspose Conv2DBackpropFilter
    Conv2DBackpropFilterV2 Conv2DBackpropInputV2 ConvertToCooTensor ConvertToListOfSparseCoreCooTensors
    ConvertToSparseCoreCsrWrappedCooTensor Copy CopyHost Cosh CrossReplicaSum DataFormatDimMap Dawsn
    DecodeAndCropJpeg DecodeBase64 DecodeBmp DecodeCSV DecodeCompressed DecodeGif DecodeImage DecodeJSONExample
    DecodeJpeg DecodeJxl DecodePng DecodeProtoV2 DecodeRaw DecodeWav DecodeWebP DeepCopy DenseBincount
    DenseCountSparseOutput DepthwiseConv2dNativeBackpropFilter DepthwiseConv2dNativeBackpropInput Diag DiagPart
    Digamma Dilation2DBackpropFilter Dilation2DBackpropInput DrawBoundingBoxesV2 DynamicPartition EagerPyFunc Eig
    Empty EncodeBase64 EncodeJpeg EncodeJpegVariableQuality EncodePng EncodeProto EncodeWav Erf Erfc Erfinv
    EuclideanNorm Expint ExtractImagePatches ExtractJpegShape ExtractVolumePatches FFT FFT2D FFT3D FFTND Fingerprint
    FresnelCos FresnelSin FusedBatchNormV2 GRUBlockCell GenerateVocabRemapping GetMinibatchSplitsWithPhysicalReplica
    GetMinibatchesInCsrWithPhysicalReplica GetSessionHandle GetSessionTensor GetStatsFromListOfSparseCoreCooTensors
    GuaranteeConst IFFT IFFT2D IFFT3D IFFTND IRFFTND Igamma Igammac ImageProjectiveTransformV2
    ImageProjectiveTransformV3 InplaceAdd InplaceSub InplaceUpdate Invert IsotonicRegression KMC2ChainInitialization
    KmeansPlusPlusInitialization LSTMBlockCell ListDiff LoadAndRemapMatrix LogMatrixDeterminant LowerBound Lu
    MatchingFiles MatrixDeterminant MatrixDiagPart MatrixInverse MatrixLogarithm MatrixSolve MatrixSquareRoot
    MatrixTriangularSolve MaxPool3D MaxPoolWithArgmax Mfcc Mod Ndtri NearestNeighbors NextAfter NonDeterministicInts
    NthElement OutfeedDequeueTupleV2 OutfeedDequeueV2 ParseTensor Polygamma PopulationCount Print PyFunc
    PyFuncStateless Qr RFFTND RaggedBincount RaggedCountSparseOutput RaggedGather RandomShuffle ReadFile ReduceJoin
    RegexFullMatch RegexReplace ResizeArea ResizeBicubic Restore RestoreSlice RestoreV2 Reverse ScaleAndTranslate
    ScatterNdNonAliasingAdd SegmentMax SegmentMean SegmentMin SegmentProd SelfAdjointEigV2 SerializeTensor
    ShardedFilename ShardedFilespec Sinh SortListOfSparseCoreCooTensors SpaceToBatch SparseAdd SparseBincount
    SparseCountSparseOutput SparseDenseCwiseAdd SparseDenseCwiseDiv SparseDenseCwiseMul SparseReduceMax
    SparseReduceMaxSparse SparseReduceSum SparseReduceSumSparse SparseSegmentMean SparseSegmentSqrtN
    SparseSegmentSum SparseSlice SparseSplit SparseTensorDenseAdd Spence StatelessRandomGetKeyCounter
    StatelessRandomGetKeyCounterAlg StatelessShuffle StaticRegexFullMatch StaticRegexReplace StringFormat StringJoin
    StringLength StringLower StringSplit StringSplitV2 StringStrip StringToHashBucket StringToHashBucketFast
    StringToHashBucketStrong StringToNumber StringUpper Substr Svd TakeManySparseFromTensorsMap Tan
    TensorArrayConcatV2 TensorScatterMax TensorScatterMin TensorScatterSub TensorStridedSliceUpdate TruncateMod
    TruncatedNormal Unbatch UnicodeDecode UnicodeDecodeWithOffsets UnicodeScript UnicodeTranscode UniqueWithCounts
    UnsortedSegmentJoin UpperBound WorkerHeartbeat Zeta
"""
"""The ops for which the converter of TensorFlow 2.22.0 was seen to have no TFLite builtin."""

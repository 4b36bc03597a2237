"""oneDNN's kernels, which optimizers may name in a graph. Each has the shapes and the arithmetic of an ordinary op."""

from optihost.ops.registry import resembles

resembles("_MklNativeFusedConv2D", "Conv2D", inputs=2)
resembles("_MklNativeFusedDepthwiseConv2dNative", "DepthwiseConv2dNative", inputs=2)
resembles("_MklNativeFusedMatMul", "MatMul", inputs=2)
resembles("_MklBatchMatMulV2", "BatchMatMulV2", inputs=2)
resembles("_MklEinsum", "Einsum", inputs=2)
resembles("_MklSoftmax", "Softmax", inputs=1)
resembles("_MklLayerNorm", "Softmax", inputs=1)
resembles("_MklSwish", "Sigmoid", inputs=1)
resembles("_FusedQuantizedConv2D", "Conv2D", inputs=2)
resembles("_FusedQuantizedDepthwiseConv2D", "DepthwiseConv2dNative", inputs=2)
resembles("_MklQuantizeV2", "QuantizeV2", inputs=3)

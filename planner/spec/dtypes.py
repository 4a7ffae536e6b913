"""The bytes of one element in each number format."""

BF16 = 2
FP32 = 4

DTYPE_BYTES = {"fp32": FP32, "bf16": BF16, "fp16": 2, "fp8": 1}
"""Plain tensors: master weights, optimizer state, gradients, and weights on the wire."""

ELEMENT_BYTES = {
    "bf16": BF16,
    "fp16": 2,
    "fp8": 1,
    "fp8-block": 1 + FP32 / 128,
    "mxfp8": 1 + 1 / 32,
    "nvfp4": 1 / 2 + 1 / 16,
}
"""A GEMM's operands, with each element's share of its block's scale."""

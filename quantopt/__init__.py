"""Optax optimizers whose state takes a quarter of the memory."""

from quantopt.alias import adam, adam8bit, adamw, adamw8bit, lion, lion8bit, sgd, sgd8bit
from quantopt.combine import apply_gradients, chain
from quantopt.ops.quantized import Blockwise, QuantizedArray, dequantize, quantize
from quantopt.report import backend_info, memory_report
from quantopt.transform import scale_by_adam, scale_by_lion, trace

__version__ = "0.1.0"

__all__ = [
    "Blockwise",
    "QuantizedArray",
    "adam",
    "adam8bit",
    "adamw",
    "adamw8bit",
    "apply_gradients",
    "backend_info",
    "chain",
    "dequantize",
    "lion",
    "lion8bit",
    "memory_report",
    "quantize",
    "scale_by_adam",
    "scale_by_lion",
    "sgd",
    "sgd8bit",
    "trace",
]

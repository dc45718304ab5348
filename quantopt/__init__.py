"""Optax optimizers whose state takes a quarter of the memory."""

from quantopt import schedules
from quantopt.alias import (
    adabelief,
    adam,
    adam8bit,
    adamw,
    adamw8bit,
    amsgrad,
    lion,
    lion8bit,
    openai_adam,
    openai_adam8bit,
    radam,
    sgd,
    sgd8bit,
)
from quantopt.clipping import clip_by_percentile
from quantopt.combine import apply_gradients, chain
from quantopt.convert import convert_state
from quantopt.factory import from_config
from quantopt.ops.quantized import Blockwise, QuantizedArray, dequantize, quantize
from quantopt.report import backend_info, memory_report
from quantopt.rounding import round_stochastically
from quantopt.transform import scale_by_adam, scale_by_lion, trace

__version__ = "0.1.0"

__all__ = [
    "Blockwise",
    "QuantizedArray",
    "adabelief",
    "adam",
    "adam8bit",
    "adamw",
    "adamw8bit",
    "amsgrad",
    "apply_gradients",
    "backend_info",
    "chain",
    "clip_by_percentile",
    "convert_state",
    "dequantize",
    "from_config",
    "lion",
    "lion8bit",
    "memory_report",
    "openai_adam",
    "openai_adam8bit",
    "quantize",
    "radam",
    "round_stochastically",
    "scale_by_adam",
    "scale_by_lion",
    "schedules",
    "sgd",
    "sgd8bit",
    "trace",
]

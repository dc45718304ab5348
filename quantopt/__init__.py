"""Optax optimizers whose state takes a quarter of the memory."""

from quantopt import nnx, schedules
from quantopt._host.weights import to_host, with_host_weights
from quantopt._inspect.backend import backend_info
from quantopt._inspect.check_state import check_state
from quantopt._inspect.edit_state import decode_state, map_moments
from quantopt._inspect.explain import explain
from quantopt._inspect.memory import memory_report
from quantopt._inspect.shardings import state_shardings
from quantopt._inspect.will_it_fit import will_it_fit
from quantopt._version import __version__ as __version__
from quantopt.clipping import clip_by_global_norm, clip_by_percentile
from quantopt.migrate.config import from_config
from quantopt.migrate.convert import convert_state
from quantopt.ops.paging import PAGING_OPTIONS
from quantopt.ops.quantized import Blockwise, QuantizedArray, dequantize, quantize
from quantopt.optimizers.adam import adam, adam8bit, adamw, adamw8bit, scale_by_adam
from quantopt.optimizers.adam_variants import (
    adabelief,
    adabelief8bit,
    amsgrad,
    amsgrad8bit,
    openai_adam,
    openai_adam8bit,
    radam,
    radam8bit,
)
from quantopt.optimizers.ademamix import ademamix, ademamix8bit
from quantopt.optimizers.lion import lion, lion8bit, scale_by_lion
from quantopt.optimizers.muon import muon, muon8bit
from quantopt.optimizers.rms import adagrad, adagrad8bit, rmsprop, rmsprop8bit
from quantopt.optimizers.sgd import sgd, sgd8bit, trace
from quantopt.optimizers.trust import lamb, lamb8bit, lars, lars8bit
from quantopt.rounding import round_stochastically
from quantopt.training.accumulation import accumulate
from quantopt.training.backward import step_in_backward
from quantopt.training.chain import chain
from quantopt.training.ema import ema_weights, get_ema_weights
from quantopt.training.finite import apply_if_finite
from quantopt.training.in_place import apply_gradients, in_place
from quantopt.training.master import master_weights
from quantopt.training.quantized_state import quantize_state

__all__ = [
    "PAGING_OPTIONS",
    "Blockwise",
    "QuantizedArray",
    "accumulate",
    "adabelief",
    "adabelief8bit",
    "adagrad",
    "adagrad8bit",
    "adam",
    "adam8bit",
    "adamw",
    "adamw8bit",
    "ademamix",
    "ademamix8bit",
    "amsgrad",
    "amsgrad8bit",
    "apply_gradients",
    "apply_if_finite",
    "backend_info",
    "chain",
    "check_state",
    "clip_by_global_norm",
    "clip_by_percentile",
    "convert_state",
    "decode_state",
    "dequantize",
    "ema_weights",
    "explain",
    "from_config",
    "get_ema_weights",
    "in_place",
    "lamb",
    "lamb8bit",
    "lars",
    "lars8bit",
    "lion",
    "lion8bit",
    "map_moments",
    "master_weights",
    "memory_report",
    "muon",
    "muon8bit",
    "nnx",
    "openai_adam",
    "openai_adam8bit",
    "quantize",
    "quantize_state",
    "radam",
    "radam8bit",
    "rmsprop",
    "rmsprop8bit",
    "round_stochastically",
    "scale_by_adam",
    "scale_by_lion",
    "schedules",
    "sgd",
    "sgd8bit",
    "state_shardings",
    "step_in_backward",
    "to_host",
    "trace",
    "will_it_fit",
    "with_host_weights",
]

"""Gives each optimizer its complete help, and derives its ``8bit`` name."""

from __future__ import annotations

import functools
import inspect
import textwrap
from collections.abc import Callable
from string import Template
from typing import Any, TypeVar, cast

import optax

Builder = Callable[..., optax.GradientTransformationExtraArgs]
_Builder = TypeVar("_Builder", bound=Builder)

_FLOAT_DTYPE = "The dtype of the first moment, in the leaves that keep it as floats."
_SHARED_ARGUMENTS = {
    "learning_rate": "Step size, a number or a schedule.",
    "b1": "Share of the first moment carried to the next step.",
    "b2": "Share of the second moment carried to the next step.",
    "eps": "Added to the root of the second moment.",
    "eps_root": "Added to the second moment under the root.",
    "mu_dtype": _FLOAT_DTYPE,
    "accumulator_dtype": _FLOAT_DTYPE,
    "nesterov": "Look one step ahead with the momentum.",
    "dampening": "Share of each gradient after the first that is left out of the trace.",
    "amsgrad": "Divide by the second moment's running maximum, taken before bias correction as "
    "PyTorch does.",
    "fold_eps": "Add ``eps`` before the root is bias-corrected, as OpenAI and labml do.",
    "bias_correction": "Correct both moments for starting at zero.",
    "degenerate_to_sgd": "Until rectified steps start, follow the first moment. ``False`` stands "
    "still, but decays.",
    "weight_decay": "The strength of weight decay, a number or a schedule.",
    "mask": "Boolean pytree, or a function of the parameters giving one, of the leaves to decay.",
    "decay_mode": "With learning rate ``a``, decay ``d`` and Adam's direction ``D``: "
    '``"decoupled"`` subtracts ``a * (D + d * p)``; ``"absolute"`` subtracts ``a * D + d * p``; '
    '``"coupled"`` adds ``d * p`` to the gradient; ``"after_step"`` multiplies ``p - a * D`` by '
    "``1 - a * d``.",
    "rounding": "How a bfloat16 or float16 weight plus its update is rounded. With "
    '``"stochastic"``, the sum is one of the two nearest values, with the right mean, so small '
    'steps add up. ``"nearest"`` is what Optax does, and loses them.',
    "codec": 'How moments are stored: ``"float32"``, ``"8bit"``, ``"4bit"``, a :class:`Blockwise`, '
    "or a function of ``(path, param)`` that returns one of them. Leaves of fewer than 4096 "
    "values stay in float32.",
    "backend": '``"auto"`` takes the best kernel on the platform, which :func:`backend_info` '
    'names. One of ``"cpu"``, ``"pallas"`` and ``"xla"`` runs that kernel or raises.',
    "paged": "Keep the state in pinned host memory, and bring it to the device a part at a time.",
    "shardings": "The parameters' shardings, as a tree of ``NamedSharding`` like them or a prefix "
    "of them. Only several TPUs with automatic mesh axes need it.",
}


def optimizer(**own_arguments: str) -> Callable[[_Builder], _Builder]:
    """Fills in a docstring: ``$name`` is the function's name, and ``$args`` its ``Args`` section.

    Args:
        **own_arguments: Help for the arguments that are not shared, or mean something else here.
    """
    described = _SHARED_ARGUMENTS | own_arguments

    def complete(build: _Builder) -> _Builder:
        signature = inspect.signature(build)
        entries = (
            textwrap.fill(f"{name}: {described[name]}", 92, subsequent_indent="    ")
            for name in signature.parameters
        )
        args = "Args:\n" + textwrap.indent("\n".join(entries), "    ")
        template = Template(inspect.getdoc(build) or "")
        build.__doc__ = template.substitute(name=build.__name__, args=args)
        return build

    return complete


def eight_bit(build: _Builder) -> _Builder:
    """Returns ``build`` with ``codec="8bit"`` as its default, and ``8bit`` added to its name."""

    @functools.wraps(build)
    def derived(*args: Any, **options: Any) -> optax.GradientTransformationExtraArgs:
        return build(*args, **{"codec": "8bit"} | options)

    name = build.__name__
    derived.__name__ = derived.__qualname__ = f"{name}8bit"
    summary = f":func:`{name}` with each moment in one byte a weight, where float32 takes four."
    own_help = (build.__doc__ or "").replace(f"quantopt.{name}(", f"quantopt.{name}8bit(")
    derived.__doc__ = f"{summary}\n\n{own_help}"
    signature = inspect.signature(build)
    options = dict(signature.parameters)
    options["codec"] = options["codec"].replace(default="8bit")
    derived.__signature__ = signature.replace(parameters=list(options.values()))  # type: ignore
    return cast(_Builder, derived)

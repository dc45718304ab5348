"""Keeps ``jit`` from pairing a donated array with a result in another memory.

``jit`` gives each donated array to the first result of its shape and dtype, wherever that lies. XLA
aborts the process if one is on the host and the other is not. By the time that a paged step is
lowered, the pairs are attributes of the program's main function, where they can still be mended.
"""

from __future__ import annotations

import collections
import weakref
from typing import Any

import jax
import numpy as np

from quantopt.ops import paging
from quantopt.ops.trials import trial

_PAIR, _MEMORY = "tf.aliasing_output", "mhlo.memory_kind"
_SEEN: weakref.WeakSet[Any] = weakref.WeakSet()  # Every leaf's step asks, but once is enough.


def pair_within_memories(module: Any) -> None:
    """Pairs anew, each in its own memory. An array that finds no result there is not donated."""
    from jax.extend.mlir import ir

    if module in _SEEN or not (main := _main_of(module)):
        return
    _SEEN.add(module)
    arguments, results = _attributes(main)
    pairs = {i: each[_PAIR].value for i, each in enumerate(arguments) if _PAIR in each}
    if all(_is_on_host(arguments[i]) == _is_on_host(results[j]) for i, j in pairs.items()):
        return
    free: dict[Any, collections.deque[int]] = collections.defaultdict(collections.deque)
    for j, (kind, each) in enumerate(zip(main.type.results, results, strict=True)):
        free[str(kind), _is_on_host(each)].append(j)
    for i in pairs:
        del arguments[i][_PAIR]
        if unpaired := free[str(main.type.inputs[i]), _is_on_host(arguments[i])]:
            arguments[i][_PAIR] = ir.IntegerAttr.get(
                ir.IntegerType.get_signless(32), unpaired.popleft()
            )
    main.attributes["arg_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(each) for each in arguments])


@trial(
    "keep jit from pairing paged state with an array on the device",
    "Upgrade quantopt. If XLA aborts, take and return the donated arrays in the same order.",
)
def works() -> None:
    """Raises unless a lowered function has the attributes that we mend."""
    host = paging.host_sharding(None)
    function = jax.jit(lambda x: x, donate_argnums=0, out_shardings=host)
    module = function.lower(jax.ShapeDtypeStruct((2,), np.float32, sharding=host)).compiler_ir()
    (argument,), (result,) = _attributes(_main_of(module))
    if argument[_PAIR].value != 0 or not (_is_on_host(argument) and _is_on_host(result)):
        raise RuntimeError("the attributes have changed")


def _main_of(module: Any) -> Any:
    functions = (op for op in module.body.operations if "sym_name" in op.attributes)
    return next((op for op in functions if op.attributes["sym_name"].value == "main"), None)


def _attributes(main: Any) -> list[list[dict[str, Any]]]:
    """Returns the attributes of each argument, and those of each result."""
    return [
        [{a.name: a.attr for a in each} for each in main.attributes[name]]
        if name in main.attributes
        else [{} for _ in types]
        for name, types in (("arg_attrs", main.type.inputs), ("res_attrs", main.type.results))
    ]


def _is_on_host(attributes: dict[str, Any]) -> bool:
    return _MEMORY in attributes and "host" in attributes[_MEMORY].value

"""Keeps ``jit`` from pairing a donated array with a result in another memory.

``jit`` gives each donated array to the first result of its shape and dtype, wherever that lies. XLA
aborts the process if one is on the host and the other is not. By the time that a paged step is
lowered, the pairs are attributes of the program's main function, where they can still be mended.
"""

from __future__ import annotations

import collections
from typing import Any

from jax.extend.mlir import ir

_PAIR, _MEMORY = "tf.aliasing_output", "mhlo.memory_kind"


def pair_within_memories(module: Any) -> None:
    """Pairs anew, each in its own memory. An array that finds no result there is not donated."""
    main = next((op for op in module.body.operations if _name_of(op) == "main"), None)
    if main is None or "arg_attrs" not in main.attributes:
        return
    arguments = _attributes(main, "arg_attrs", len(main.type.inputs))
    results = _attributes(main, "res_attrs", len(main.type.results))
    pairs = {
        i: ir.IntegerAttr(each[_PAIR]).value for i, each in enumerate(arguments) if _PAIR in each
    }
    if all(_is_on_host(arguments[i]) == _is_on_host(results[j]) for i, j in pairs.items()):
        return
    free: dict[Any, collections.deque[int]] = collections.defaultdict(collections.deque)
    for j, (kind, each) in enumerate(zip(main.type.results, results, strict=True)):
        free[str(kind), _is_on_host(each)].append(j)
    for i in pairs:
        del arguments[i][_PAIR]
        if waiting := free[str(main.type.inputs[i]), _is_on_host(arguments[i])]:
            arguments[i][_PAIR] = ir.IntegerAttr.get(
                ir.IntegerType.get_signless(32), waiting.popleft()
            )
    main.attributes["arg_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(each) for each in arguments])


def _name_of(op: Any) -> str | None:
    return ir.StringAttr(op.attributes["sym_name"]).value if "sym_name" in op.attributes else None


def _attributes(function: Any, name: str, count: int) -> list[dict[str, Any]]:
    if name not in function.attributes:
        return [{} for _ in range(count)]
    return [{a.name: a.attr for a in each} for each in function.attributes[name]]


def _is_on_host(attributes: dict[str, Any]) -> bool:
    return _MEMORY in attributes and "host" in ir.StringAttr(attributes[_MEMORY]).value

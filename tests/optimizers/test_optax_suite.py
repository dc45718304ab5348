"""Optax's own tests, with our optimizers in the place of those that we have too."""

import functools
import importlib
import inspect
import os
import re
import unittest
import unittest.mock

import pytest
from optax._src import alias

import quantopt

CODECS = {"float32": "float32", "quantized": quantopt.Blockwise(min_size=0)}
OURS = {name: build for name, build in quantopt.optimizers.BY_NAME.items() if hasattr(alias, name)}
OURS |= {f"n{name}": functools.partial(OURS[name], nesterov=True) for name in ("adam", "adamw")}

# Each pattern is looked for in the codec's name, the test's name and its arguments.
EXPECTED_FAILURES = {
    r"complex": "complex parameters and state need optax.contrib.split_real_and_imaginary",
    r"quantized test_explicit_dtype": "the state holds codes, whatever dtype is asked for",
    r"test_explicit_dtype.*params_dtype='bfloat16', state_dtype=None": (
        "float state is float32, where Optax takes the parameters' dtype"
    ),
}


def with_codec(name, codec):
    build = OURS[name]

    @functools.wraps(getattr(alias, name))
    def builder(*args, **options):
        bound = inspect.signature(builder).bind(*args, **options).arguments
        has_state = name != "sgd" or bound.get("momentum") is not None
        return build(*args, **options, **({"codec": codec} if has_state else {}))

    return builder


def cases_of(module_name, class_name):
    """Yields each of a class's tests that uses one of our optimizers, with its description."""
    with unittest.mock.patch.dict(os.environ):  # sharding_test sets XLA_FLAGS.
        module = importlib.import_module(f"optax._src.{module_name}")
    for test in unittest.defaultTestLoader.loadTestsFromTestCase(getattr(module, class_name)):
        description = test.id().rpartition(f"{class_name}.")[2]
        name = re.search(r"opt_name='(\w+?)(?:_mom)?'|_([a-z]+)$", description)
        if name and (name[1] or name[2]) in OURS:
            yield test, description


def each_case(module_name, class_name, slow=()):
    params = []
    for codec in CODECS:
        for test, description in cases_of(module_name, class_name):
            label = f"{codec} {description}"
            reasons = [
                why for pattern, why in EXPECTED_FAILURES.items() if re.search(pattern, label)
            ]
            name = re.sub(r" at 0x\w+", "", label)
            marks = [pytest.mark.slow] if codec in slow else []
            params.append(pytest.param(codec, test, reasons, id=name, marks=marks))
    return pytest.mark.parametrize(("codec", "test", "reasons"), params)


def check(test, reasons):
    result = unittest.TestResult()
    test.run(result)
    problems = [text for _, text in result.errors + result.failures]
    if result.skipped and not problems:
        pytest.skip(result.skipped[0][1])
    assert bool(problems) == bool(reasons), "\n".join(problems) or f"It passes, despite: {reasons}"
    if reasons:
        pytest.xfail(reasons[0])


@each_case("alias_test", "AliasTest", slow=["float32"])
@pytest.mark.runs_long
@pytest.mark.sampled
def test_alias(codec, test, reasons, monkeypatch):
    for name in OURS:
        monkeypatch.setattr(alias, name, with_codec(name, CODECS[codec]))
    check(test, reasons)


@each_case("sharding_test", "ShardingTest")
@pytest.mark.sampled
def test_sharding(codec, test, reasons):
    """These hold optimizers that were built on import, so ours is given to the function itself."""
    name = test._testMethodName.rpartition("_")[2]
    function = getattr(type(test), test._testMethodName).__wrapped__
    function(test, with_codec(name, CODECS[codec])(1.0))

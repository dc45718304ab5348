"""Settings that must be in place before JAX starts a back end, and the tests' tiers."""

import collections
import os
import random

import hypothesis
import jax
import pytest

# Most of the suite's time goes into compiling small programs, which these make far quicker.
# The nightly run turns LLVM's optimizations back on, through XLA_FLAGS.
_QUICK = ["--xla_cpu_parallel_codegen_split_count=1", "--xla_backend_optimization_level=0"]
if jax.__version_info__ < (0, 11):
    _QUICK.append("--xla_cpu_use_fusion_emitters=false")
os.environ["XLA_FLAGS"] = " ".join([*_QUICK, os.environ.get("XLA_FLAGS", "")]).strip()
jax.config.update("jax_num_cpu_devices", 8)

hypothesis.settings.register_profile(
    "quantopt",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("quantopt")

pytest.register_assert_rewrite("cases", "kernel_cases")

QUICK_CASES = 2


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Leaves a few cases of each parametrized test in the quick tier, and makes the others wide."""
    sweeps = collections.defaultdict(list)
    for item in items:
        if not any(map(item.get_closest_marker, ["slow", "wide"])):
            sweeps[item.nodeid.partition("[")[0]].append(item)
    for name, cases in sweeps.items():
        random.Random(name).shuffle(cases)
        for item in cases[QUICK_CASES:]:
            item.add_marker("wide")


@pytest.fixture
def triton_modules(monkeypatch):
    """Collects the text of each Triton module that is lowered."""
    from jax._src.pallas.triton import lowering

    texts, original = [], lowering.lower_jaxpr_to_triton_module

    def record(*args, **kwargs):
        result = original(*args, **kwargs)
        texts.append(result.module.operation.get_asm())
        return result

    monkeypatch.setattr(lowering, "lower_jaxpr_to_triton_module", record)
    return texts

"""Settings that must be in place before JAX starts a back end, and the tests' tiers."""

import collections
import gc
import os
import random

import hypothesis
import jax
import pytest

# Most of the suite's time goes into compiling small programs, which these halve.
_QUICK = ["--xla_cpu_parallel_codegen_split_count=1"]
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

QUICK_CASES, SAMPLED_CASES = 1, 3
_NIGHTLY = bool(os.environ.get("QUANTOPT_NIGHTLY"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Leaves one case of each parametrized test in the quick tier, and makes the others wide.

    Of a ``sampled`` test, all but a few cases run only at night.
    """
    sweeps = collections.defaultdict(list)
    for item in items:
        if not item.get_closest_marker("slow"):
            sweeps[item.nodeid.partition("[")[0]].append(item)
    for name, cases in sweeps.items():
        random.Random(name).shuffle(cases)
        for n, item in enumerate(cases):
            if n >= SAMPLED_CASES and item.get_closest_marker("sampled") and not _NIGHTLY:
                item.add_marker("slow")
            elif n >= QUICK_CASES or item.get_closest_marker("runs_long"):
                item.add_marker("wide")


def pytest_collection_finish():
    """JAX's caches hold millions of objects, which Python's collector would keep going through."""
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)


@pytest.fixture(autouse=True)
def _compile_quickly(request):
    """Turns LLVM's optimizations off, except at night and where running costs more than they do."""
    is_optimized = _NIGHTLY or request.node.get_closest_marker("runs_long") is not None
    jax.config.update("jax_disable_most_optimizations", not is_optimized)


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

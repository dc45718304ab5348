"""The installed library loads on an emulated x86 processor, and offers only what runs there.

jaxlib's wheels refuse to import without AVX, so JAX itself cannot step on qemu64.
``tests/native/check.sh no-avx`` steps the kernel there.
"""

import platform
import shutil
import subprocess
import sys

import pytest

from quantopt.ops.backends import cpu

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"),
    reason="needs an x86-64 build and qemu-user",
)

LIST_ISAS = """
import ctypes, sys
isas = ctypes.CDLL(sys.argv[1]).QuantoptIsas
isas.restype = ctypes.c_char_p
print(isas().decode())
"""
STEP = """
import jax, numpy as np, quantopt
tx, w = quantopt.lion8bit(0.5, weight_decay=0.0, backend="cpu"), np.ones((21, 203), np.float32)
new, _ = jax.jit(lambda w: quantopt.apply_gradients(tx, w, tx.init(w), w))(w)
print(quantopt.backend_info().isa, *np.unique(np.asarray(new)))
"""


def emulate(processor, *arguments):
    """Runs Python on one of qemu's processor models, and returns the words that it printed."""
    command = ["qemu-x86_64", "-cpu", processor, sys.executable, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.mark.parametrize("processor", ["qemu64", "SandyBridge", "Haswell,-fma", "Haswell,-f16c"])
def test_the_library_offers_what_the_processor_has(processor):
    assert emulate(processor, "-S", "-c", LIST_ISAS, cpu._library_path()) == ["sse2"]


@pytest.mark.slow
def test_the_oldest_processor_that_jaxlib_accepts_imports_and_steps():
    assert emulate("SandyBridge", "-c", STEP) == ["sse2", "0.5"]

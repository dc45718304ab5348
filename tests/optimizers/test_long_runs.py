"""Runs that are killed, that share a process, and that go on for long."""

import concurrent.futures
import signal
import subprocess
import sys

import jax
import pytest
from cases import assert_identical, in_new_process, normal

import quantopt

TRAIN = """
import hashlib, os, signal, sys
import jax, jax.numpy as jnp, numpy as np, orbax.checkpoint as ocp, quantopt

folder, fatal_step = sys.argv[1], int(sys.argv[2])
codec = lambda path, param: "4bit" if param.ndim == 1 else "8bit"
tx = quantopt.chain(quantopt.adamw(1e-2, codec=codec), quantopt.round_stochastically())
params = [jnp.ones((40, 131), jnp.bfloat16), jnp.ones(4097)]
step = jax.jit(
    lambda i, p, s: quantopt.apply_gradients(tx, [jnp.sin(i * x.cumsum(-1)) for x in p], s, p)
)
held = params, tx.init(params)
with ocp.CheckpointManager(folder) as manager:
    start = manager.latest_step() or 0
    if start:
        held = manager.restore(start, args=ocp.args.StandardRestore(held))
    for i in range(start + 1, 21):
        held = step(i, *held)
        if i % 5 == 0:
            manager.save(i, args=ocp.args.StandardSave(held))
        if i == fatal_step:  # While that step's checkpoint is still being written.
            os.kill(os.getpid(), signal.SIGKILL)
data = b"".join(np.asarray(x).tobytes() for x in jax.tree.leaves(held))
print(start, hashlib.sha256(data).hexdigest())
"""


@pytest.mark.wide
def test_a_killed_run_resumes_to_the_same_bits(tmp_path):
    def train(folder, fatal_step):
        command = [sys.executable, "-P", "-c", TRAIN, str(tmp_path / folder), str(fatal_step)]
        return subprocess.run(command, capture_output=True, text=True, timeout=300)

    assert train("killed", 10).returncode == -signal.SIGKILL
    resumed, whole = train("killed", 0), train("whole", 0)
    assert resumed.returncode == whole.returncode == 0, resumed.stderr + whole.stderr
    start, digest = resumed.stdout.split()
    assert start in ("5", "10") and whole.stdout.split() == ["0", digest]


def test_eight_threads_get_the_results_of_one():
    tx = quantopt.adamw8bit(1e-2)
    step = jax.jit(lambda p, s, g: quantopt.apply_gradients(tx, g, s, p), donate_argnums=(0, 1))

    def train(seed):
        grads = normal((300, 1031), seed)  # Several of the kernel's tasks.
        held = jax.numpy.array(grads), tx.init(grads)
        for _ in range(30):
            held = step(*held, grads)
        return jax.device_get(held)

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        together = list(pool.map(train, range(8)))
    assert_identical(together, list(map(train, range(8))))


@pytest.mark.wide
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_resident_memory_is_flat_over_20000_steps():
    script = """
import os, jax, jax.numpy as jnp, quantopt
tx = quantopt.lion8bit(1e-3)
step = jax.jit(lambda p, s, g: quantopt.apply_gradients(tx, g, s, p), donate_argnums=(0, 1))
make = lambda: [jnp.ones((129, 1024)), jnp.ones(9)]
grads, held = make(), (make(), tx.init(make()))
for steps in (2000, 20000):
    for _ in range(steps):
        held = jax.block_until_ready(step(*held, grads))
    print(int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE"))
"""
    before, after = map(int, in_new_process(script).split())
    assert after - before < 1 << 20  # A leak of one small allocation a call would exceed it.

"""Importing quantopt leaves JAX for the user to configure."""

from cases import in_new_process


def test_importing_starts_no_back_end():
    """JAX refuses this setting once one has started."""
    script = 'import jax, quantopt; jax.config.update("jax_num_cpu_devices", 3)'
    assert in_new_process(f"{script}; print(jax.device_count())").strip() == "3"

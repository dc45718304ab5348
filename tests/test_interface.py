"""All that a release offered still imports, and takes the same arguments."""

import inspect
import json
import pkgutil
from pathlib import Path

import pytest
from cases import in_new_process

from quantopt.migrate.config import _BUILDERS

ROOT = Path(__file__).parent.parent
RELEASED = json.loads((ROOT / "tests" / "data" / "interface_2f63acd.json").read_text())


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_a_released_name_takes_the_same_arguments(name):
    """Further arguments may follow, and one that was required may gain a default."""
    now = inspect.signature(pkgutil.resolve_name(name)).parameters
    released = RELEASED["signatures"][name]
    for place, (argument, kind, *default) in enumerate(released):
        assert now[argument].kind.name == kind
        assert kind != "POSITIONAL_OR_KEYWORD" or list(now).index(argument) == place
        assert default in ([], [repr(now[argument].default)])
    for argument in now.keys() - {each[0] for each in released}:
        assert now[argument].default is not inspect.Parameter.empty


def test_from_config_takes_every_released_name_and_option():
    for name, options in RELEASED["from_config"].items():
        assert set(options) <= set(inspect.signature(_BUILDERS[name]).parameters), name


def test_the_examples_take_every_released_flag():
    for script, flags in RELEASED["example_flags"].items():
        source = (ROOT / "examples" / script).read_text(encoding="utf-8")
        assert [flag for flag in flags if f'"{flag}"' not in source] == []


def test_importing_starts_no_back_end():
    """JAX refuses this setting once one has started."""
    script = 'import jax, quantopt; jax.config.update("jax_num_cpu_devices", 3)'
    assert in_new_process(f"{script}; print(jax.device_count())").strip() == "3"

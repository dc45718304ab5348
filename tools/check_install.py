"""Installs the last commit in each way that a user would, and runs the README's first example.

    python tools/check_install.py                       # every route; compiles the kernel thrice
    python tools/check_install.py wheel --dist dist     # one route, keeping the sdist and the wheel

Each route gets a new environment outside the checkout:

    wheel         the wheel that the sdist builds
    sdist         the sdist, with every build and run-time requirement at its lower bound
    git           a git+file:// address
    no-compiler   the sdist, with no compiler, make or CMake to be found

It needs git, a C++17 compiler and a package index. Uncommitted changes are not seen.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ROUTES = ("wheel", "sdist", "git", "no-compiler")
KERNEL = "quantopt/ops/libquantopt_cpu.so"

# After the README's example: trains on with it, traces another optimizer, and says what ran.
PROBE = """
import json, sys, warnings

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    exec(sys.argv[1])
    import jax, jax.numpy as jnp, quantopt

    def size():
        return sum(float(jnp.sum(leaf**2)) for leaf in jax.tree.leaves(state.params))

    step, before = jax.jit(step), size()
    for _ in range(10):
        state = step(state)
    other = quantopt.lion8bit(1e-3)
    other.update(state.params, other.init(state.params), state.params)

print(json.dumps({
    "file": quantopt.__file__,
    "jax": jax.__version__,
    "backend": quantopt.backend_info().backend,
    "calls_kernel": "@quantopt_step" in step.lower(state).as_text(),
    "learns": size() < before,
    "warnings": [str(w.message) for w in caught if "quantopt" in str(w.message)],
}))
"""


def run(*command: str | Path, cwd: Path, **variables: str) -> str:
    """Returns a command's output, or exits with it if the command fails."""
    env = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"} | variables
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    require(done.returncode == 0, f"{done.stdout}{done.stderr}\n{command} failed.")
    return done.stdout


def require(condition: object, problem: str) -> None:
    if not condition:
        sys.exit(problem)


def new_python(folder: Path) -> Path:
    run(sys.executable, "-m", "venv", folder, cwd=folder.parent)
    return folder / "bin" / "python"


def build(clone: Path, dist: Path, with_wheel: bool) -> None:
    """Builds the distributions, and checks that they hold what the commit does and no more."""
    python = new_python(clone.parent / "builder")
    run(python, "-m", "pip", "install", "build", cwd=clone)
    run(python, "-m", "build", "--outdir", dist, *([] if with_wheel else ["--sdist"]), cwd=clone)
    tracked = {name for name in run("git", "ls-files", cwd=clone).splitlines() if name[0] != "."}

    with tarfile.open(next(dist.glob("*.tar.gz"))) as sdist:
        held = {member.name.partition("/")[2] for member in sdist if member.isfile()}
    odd = held ^ (tracked | {"PKG-INFO"})
    require(not odd, f"The sdist lacks, or should not hold: {sorted(odd)}")
    if with_wheel:
        with zipfile.ZipFile(next(dist.glob("*.whl"))) as wheel:
            held = {name for name in wheel.namelist() if ".dist-info/" not in name}
        modules = {name for name in tracked if re.fullmatch(r"quantopt/.*\.py", name)}
        odd = held ^ (modules | {KERNEL, "quantopt/py.typed"})
        require(not odd, f"The wheel lacks, or should not hold: {sorted(odd)}")


def lower_bounds(clone: Path) -> dict[str, str]:
    """Returns the variables that hold pip to the oldest releases that pyproject.toml allows."""
    config = tomllib.loads((clone / "pyproject.toml").read_text(encoding="utf-8"))
    requirements = config["build-system"]["requires"] + config["project"]["dependencies"]
    pins = clone.parent / "lowest.txt"
    pins.write_text("\n".join(requirements).replace(">=", "=="), encoding="utf-8")
    return {"PIP_CONSTRAINT": str(pins), "PIP_BUILD_CONSTRAINT": str(pins)}


def check(route: str, clone: Path, dist: Path) -> None:
    """Installs by one route, and checks which back end steps the example."""
    home = clone.parent / route
    python = new_python(home)
    if route == "git":
        source = f"git+{clone.as_uri()}"
    else:
        source = str(next(dist.glob("*.whl" if route == "wheel" else "*.tar.gz")))
    variables = lower_bounds(clone) if route == "sdist" else {}
    if route == "no-compiler":
        # CMake looks in /usr/bin whatever PATH says, unless CXX names the compiler.
        variables = {"PATH": str(python.parent), "CXX": str(home / "no-such-compiler")}
    # Without its cache, pip cannot hand one route the wheel that another built.
    install = ["-m", "pip", "install", "--no-cache-dir", "--no-compile", source]
    run(python, *install, cwd=home, **variables)
    run(python, "-m", "pip", "install", "--no-compile", "flax", cwd=home, **variables)

    readme = (clone / "README.md").read_text(encoding="utf-8")
    example = re.findall(r"^```python\n(.*?)^```", readme, re.S | re.M)[0]
    output = run(python, "-c", PROBE, example, cwd=home, JAX_PLATFORMS="cpu")
    seen = json.loads(output.splitlines()[-1])
    compiled = route != "no-compiler"
    for holds, problem in [
        (Path(seen["file"]).is_relative_to(home), "another copy of quantopt was imported"),
        (seen["backend"] == ("cpu" if compiled else "xla"), "the wrong back end was chosen"),
        (seen["calls_kernel"] == compiled, "the step does not run on the chosen back end"),
        (seen["learns"], "the example's loss does not fall"),
        (len(seen["warnings"]) == (0 if compiled else 1), "the number of warnings is wrong"),
        (all("compiler" in text for text in seen["warnings"]), "the warning names no cure"),
    ]:
        require(holds, f"{route}: {problem}: {seen}")
    print(f"{route}: back end {seen['backend']!r} on JAX {seen['jax']}", flush=True)
    for text in seen["warnings"]:
        print(f"  warned: {text}", flush=True)
    shutil.rmtree(home)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("routes", nargs="*", help="by default, all of them")
    parser.add_argument("--dist", type=Path, help="a folder to copy the distributions to")
    args = parser.parse_args()
    if unknown := set(args.routes) - set(ROUTES):
        parser.error(f"the routes are {', '.join(ROUTES)}; got {', '.join(sorted(unknown))}")
    routes = [route for route in ROUTES if route in (args.routes or ROUTES)]

    with tempfile.TemporaryDirectory() as name:
        work = Path(name).resolve()
        clone, dist = work / "clone", work / "dist"
        run("git", "clone", ROOT, clone, cwd=work)
        build(clone, dist, with_wheel="wheel" in routes)
        if args.dist:
            shutil.copytree(dist, args.dist, dirs_exist_ok=True)
        for route in routes:
            check(route, clone, dist)


if __name__ == "__main__":
    main()

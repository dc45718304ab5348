import importlib.metadata
import importlib.util
import subprocess
import sys

REPOSITORY = ""  # Where to install quantopt from: the address of its git repository.

found = importlib.util.find_spec("quantopt")
if found is None or found.origin is None:  # A bare folder of that name has no origin.
    if not REPOSITORY:
        raise RuntimeError(
            "quantopt is not installed, and REPOSITORY is empty. Set it in this cell to the "
            "repository's https://, ssh:// or file:// address, and run the cell again."
        )
    print("Installing quantopt and compiling its kernel. This takes a few minutes.")
    # JAX may be upgraded, and an accelerator's plugin works only with its own version of JAX.
    plugins = {"jax-cuda12-plugin": "cuda12", "jax-cuda13-plugin": "cuda13", "libtpu": "tpu"}
    installed = {each.name.replace("_", "-") for each in importlib.metadata.distributions()}
    extras = ",".join(["notebooks", *(plugins[name] for name in plugins if name in installed)])
    wanted = f"quantopt[{extras}] @ git+{REPOSITORY.removeprefix('git+')}"
    pip = subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", wanted], capture_output=True, text=True
    )
    if pip.returncode:
        raise RuntimeError(f"pip could not install {wanted}:\n{pip.stderr}")
    importlib.invalidate_caches()
    for name in {"jax", "numpy"} & set(sys.modules):
        if sys.modules[name].__version__ != importlib.metadata.version(name):
            raise RuntimeError(f"pip upgraded {name}. Restart the session, then run all cells.")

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
    wanted = f"quantopt[notebooks] @ git+{REPOSITORY.removeprefix('git+')}"
    pip = subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", wanted], capture_output=True, text=True
    )
    if pip.returncode:
        raise RuntimeError(f"pip could not install {wanted}:\n{pip.stderr}")
    importlib.invalidate_caches()
    for name in {"jax", "numpy"} & set(sys.modules):
        if sys.modules[name].__version__ != importlib.metadata.version(name):
            raise RuntimeError(f"pip upgraded {name}. Restart the session, then run all cells.")

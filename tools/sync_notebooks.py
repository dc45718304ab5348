"""Makes notebooks/install_cell.py every notebook's first code cell, and clears their outputs.

The repository's address is set in that file. Run this after changing it, or after editing a
notebook; the tests fail until then.
"""

import json
from pathlib import Path

NOTEBOOKS = Path(__file__).resolve().parent.parent / "notebooks"


def synced(text: str) -> str:
    """Returns a notebook's text as it should be stored."""
    notebook = json.loads(text)
    code = [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]
    for cell in code:
        cell.update(execution_count=None, metadata={}, outputs=[])
    install = (NOTEBOOKS / "install_cell.py").read_text(encoding="utf-8")
    code[0]["source"] = install.rstrip().splitlines(keepends=True)
    return json.dumps(notebook, indent=1, sort_keys=True, ensure_ascii=False) + "\n"


if __name__ == "__main__":
    for path in NOTEBOOKS.glob("*.ipynb"):
        path.write_text(synced(path.read_text(encoding="utf-8")), encoding="utf-8")

"""Writes docs/tutorial.ipynb from docs/tutorial.md: `python docs/site/notebook.py`."""

import json
import re
from pathlib import Path

DOCS = Path(__file__).parents[1]


def from_page(page: str) -> str:
    """The page's prose and code as cells. Its printed outputs are left for the reader to make."""
    page = page.replace(" This page is also [a notebook](tutorial.ipynb).", "")
    parts = re.split(r"(?ms)^```(\w+)\n(.*?)^```\n", page)
    cells: list[dict[str, object]] = []

    def add(kind: str, text: str, **more: object) -> None:
        if source := text.strip().splitlines(keepends=True):
            cell = {"cell_type": kind, "id": f"cell-{len(cells)}", "metadata": {}, "source": source}
            cells.append(cell | more)

    add("markdown", parts[0])
    for language, code, prose in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
        if language == "sh":  # A notebook runs in its own folder, one below the clone's root.
            code = code.replace("pip install .", "%pip install -q ..")
        if language != "text":
            add("code", code, execution_count=None, outputs=[])
        add("markdown", prose)
    kernel = {"display_name": "Python 3", "language": "python", "name": "python3"}
    notebook = {"cells": cells, "metadata": {"kernelspec": kernel}}
    return json.dumps(notebook | {"nbformat": 4, "nbformat_minor": 5}, indent=1) + "\n"


if __name__ == "__main__":
    text = from_page((DOCS / "tutorial.md").read_text("utf-8"))
    (DOCS / "tutorial.ipynb").write_text(text, "utf-8")

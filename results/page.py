"""Rebuilds the tables and figures of the docs from the summaries in this folder.

    python -m results.page

The text between `<!-- NAME -->` and `<!-- end -->`, in each of `PAGES`, is replaced by
the table of that name.
"""

import re

from results import figures, tables
from results.summaries import HERE

PAGES = [HERE.parent / page for page in ("docs/results.md", "docs/uploads.md", "README.md")]


def fill(page: str) -> str:
    return re.sub(
        r"(?s)<!-- (\w+) -->.*?<!-- end -->",
        lambda found: f"<!-- {found[1]} -->\n{tables.BY_NAME[found[1]]()}\n<!-- end -->",
        page,
    )


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(fill(path.read_text("utf-8")), "utf-8")
    figures.draw_headline()
    figures.draw_full_length()
    figures.draw_failure_map()

"""The manual's pages, and the examples in them."""

import re

from tests.conftest import ROOT


def section(page, heading=None):
    """A page, or what stands under one of its headings."""
    text = (ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8")
    if heading is None:
        return text
    start = re.search(rf"(?m)^(#+) {re.escape(heading)}\n", text)
    return re.split(rf"(?m)^#{{2,{len(start[1])}}} ", text[start.end() :])[0]


def examples(page, heading=None):
    return re.findall(r"```python\n(.*?)```", section(page, heading), re.DOTALL)

"""The commands of the pages in docs/."""

import re

from lab import REPOSITORY


def commands(heading: str, page_name: str = "deployment") -> str:
    """Every `sh` block from that heading to the next of any level."""
    page = (REPOSITORY / f"docs/{page_name}.md").read_text()
    sections = dict(part.split("\n", 1) for part in re.split(r"^##+ ", page, flags=re.MULTILINE))
    blocks = re.findall(r"^```sh\n(.*?)^```", sections[heading], flags=re.MULTILINE | re.DOTALL)
    assert blocks, f"{heading} has no commands"
    return "".join(blocks)

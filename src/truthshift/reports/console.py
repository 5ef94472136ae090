"""Prints text from users and models. It imports no table or chart library, so that `generate` starts sooner."""

import re
from collections.abc import Iterable, Mapping

from rich import box
from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text


def escape_controls(text: str) -> str:
    """Return `text` with its control characters escaped, so that a terminal does not interpret them."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def print_streams(streams: Mapping[str, Iterable[str]]) -> None:
    """Print each stream of text in a column under its name. A terminal shows the text as it arrives."""
    console, texts = Console(highlight=False), dict.fromkeys(streams, "")

    def create_table() -> Table:
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, expand=True)
        for heading in texts:
            table.add_column(heading, ratio=1, overflow="fold")
        table.add_row(*(Text(escape_controls(text.strip())) for text in texts.values()))
        return table

    with Live(console=console, get_renderable=create_table, transient=True):
        for heading, fragments in streams.items():
            for fragment in fragments:
                texts[heading] += fragment
    console.print(create_table())

"""Printing results and progress. Colour and bars are for terminals only."""

import json
import os
import sys
from collections.abc import Sequence

from colorama import Style
from tabulate import tabulate
from tqdm import tqdm


def print_json(document: object) -> None:
    print(json.dumps(document, indent=1))


def paint(text: str, colour: str) -> str:
    """Return `text` in one of colorama's colours if standard output is a terminal that wants them."""
    return f"{colour}{text}{Style.RESET_ALL}" if sys.stdout.isatty() and not os.environ.get("NO_COLOR") else text


def printable(text: object, width: int = 10_000) -> str:
    """Return a user's name or path on one line, with nothing in it that a terminal would obey."""
    line = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(text))
    line = line.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding)
    return line if len(line) <= width else f"{line[: width - 3]}..."


def print_table(headers: Sequence[str], rows: Sequence[Sequence[object]], align: Sequence[str]) -> None:
    cells = [[f"{cell:,}" if isinstance(cell, int) else cell for cell in row] for row in rows]
    print(tabulate(cells, headers, colalign=align, disable_numparse=True))


def progress_bar(unit: str, total: int | None = None) -> tqdm:
    return tqdm(total=total, unit=f" {unit}", leave=False, disable=None, dynamic_ncols=True)

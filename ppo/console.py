"""Status lines on standard error, above the progress bar."""

import os
import sys

from colorama import Fore, Style
from tqdm import tqdm

NEWS, GOOD, TROUBLE = Fore.CYAN, Fore.GREEN, Fore.YELLOW


def say(line: str, colour: str = NEWS) -> None:
    coloured = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
    tqdm.write(f"{colour}{line}{Style.RESET_ALL}" if coloured else line, sys.stderr)

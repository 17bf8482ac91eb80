"""Debian 12 has Python 3.11.2, and CI may have a later one."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_no_pattern_repeats_a_group_possessively():
    """Before 3.11.5 such a repeat keeps the text of its failed last turn. An atomic group round it is right."""
    sources = [path for package in ("passopt", "env_service", "ppo", "cli") for path in (ROOT / package).rglob("*.py")]
    lines = (line for path in sources for line in path.read_text().splitlines())
    assert sources and [line for line in lines if re.search(r"""(\bre\.|\brb?["']).*(?<!\\)\)[*+?]\+""", line)] == []

"""The code that a user has excluded."""

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from passopt.staging import Staging


def excluded_functions(staging: "Staging", is_excluded: Callable[[str], bool]) -> set[str]:
    """Return the functions that match, those that they call, and those that hold their code after inlining."""
    excluded = set(filter(is_excluded, staging.source.functions))
    if excluded:
        # What an excluded function calls is part of its timing too.
        excluded |= staging.source.reachable_from(excluded)
        excluded |= staging.source.holders(excluded, staging.graph("").functions)
    return excluded

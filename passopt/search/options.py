"""The settings of a search or a replay."""

from collections.abc import Callable
from dataclasses import dataclass

from passopt.objects.object_file import DEFAULT_FRAME_GROWTH
from passopt.search.budget import EFFORTS

LEVERS = frozenset({"backend", "stage", "inlining", "functions", "endings"})


@dataclass(frozen=True)
class SearchOptions:
    budget: int = EFFORTS["default"]  # tries for each function of the baseline, on average
    seed: int = 0
    frame_growth: int = DEFAULT_FRAME_GROWTH
    excluded: Callable[[str], bool] | None = None  # by symbol name: functions to leave as the compiler made them
    no_secrets: bool = False  # the user declares that the code holds none, so it may gain branches and lose wipes
    levers: frozenset[str] = LEVERS
    progress: Callable[[int, int], None] | None = None  # tries spent, and allowed. It may raise to end the search

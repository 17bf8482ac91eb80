"""The settings of a search or a replay."""

from collections.abc import Callable
from dataclasses import dataclass

from passopt.objects.object_file import DEFAULT_FRAME_GROWTH
from passopt.search.budget import EFFORTS


@dataclass(frozen=True)
class SearchOptions:
    """What the user asks of one search or replay."""

    budget: int = EFFORTS["default"]  # tries for each function of the baseline, on average
    seed: int = 0
    frame_growth: int = DEFAULT_FRAME_GROWTH
    excluded: Callable[[str], bool] | None = None  # by symbol name: functions to leave as the compiler made them
    no_secrets: bool = False  # the user declares that the code holds none, so it may gain branches and lose wipes
    keep_speed: bool | None = None  # take only savings that should cost no time. None leaves it to the unit's level
    without: str = ""  # the name of a lever that an ablation leaves alone
    progress: Callable[[int, int], None] | None = None  # tries spent, and allowed. It may raise to end the search

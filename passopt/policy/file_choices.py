"""The choices that `tune` makes for a whole hot file, and what the file advisor sees of each."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from passopt.engines.features import FEATURE_NAMES
from passopt.levers.codegen_options import speed_choices
from passopt.objects.contents import Processor
from passopt.plans.plan import SpeedPlan
from passopt.plans.speed_pipelines import COMPILERS_OWN, SECOND_ROUND, USE_COUNTS


class FileChoice(NamedTuple):
    """An early pipeline with or without branch counts, a change to inlining, or a code generator's option to toggle."""

    lever: str
    value: str

    def __str__(self) -> str:
        return f"{self.lever} {self.value}"

    @property
    def restages(self) -> bool:
        return self.lever in ("counted", "stage")


_OPTIONS = speed_choices(Processor.X86_64, secrets=False)
# In the order of the fixed control, which has the likeliest gains first.
FILE_CHOICES = (
    *(FileChoice("counted", name) for name in (SECOND_ROUND, "light", COMPILERS_OWN, "stock")),
    FileChoice("threshold", "1000"),
    *(FileChoice("stage", name) for name in ("light", SECOND_ROUND, "stock")),
    *(FileChoice("backend", rivals[0]) for rivals in _OPTIONS),
    *(FileChoice("threshold", "3000"), FileChoice("threshold", "60"), FileChoice("inlining", "hot callees")),
    *(FileChoice("backend", option) for rivals in _OPTIONS for option in rivals[1:]),
)

# Few, since a training split has only some dozens of hot files.
_DENSITIES = (
    *("blocks", "loops", "loop_blocks", "switch_cases", "op_call", "op_select", "op_load", "op_store", "op_fmul"),
    "vector_values",
)
FILE_FEATURE_NAMES = (
    *("optimised", "inlines", "counted", "put_back_share", "threshold", "options"),
    *("functions", "hot_functions", "hot_instructions"),
    *(f"hot_{name}" for name in _DENSITIES),
    "turns_off",
    *(f"chooses_{choice.lever}_{choice.value}" for choice in FILE_CHOICES),
)


class FileSummary(NamedTuple):
    """What is known of a hot file from the compiler's own build of it."""

    functions: int
    shares: Mapping[str, float]  # of the run, for each hot function
    features: Mapping[str, Sequence[float]]  # of their optimised IR


def file_observations(summary: FileSummary, plan: SpeedPlan, choices: Sequence[FileChoice]) -> NDArray[np.float32]:
    """Return a row for each of `choices` as a change to `plan`. Each hot function counts by its share of the time."""
    stage, whole, code = plan.early, sum(summary.shares.values()), np.zeros(1 + len(_DENSITIES))
    for name, features in summary.features.items():
        found = dict(zip(FEATURE_NAMES, features, strict=True))
        size = 1 + found["instructions"]
        code += summary.shares[name] / whole * np.log1p([size, *(100 * found[each] / size for each in _DENSITIES)])
    state = (
        *(stage.optimised, "inline" in stage.pipeline, USE_COUNTS in stage.prepare + stage.pipeline),
        sum(share for name, share in summary.shares.items() if name in stage.stock) / (whole or 1),
        math.log((plan.inline_threshold or 250) / 250),
        *(len(stage.backend), math.log1p(summary.functions), math.log1p(len(summary.shares)), *code),
    )
    rows = [(*state, choice.value in stage.backend, *(choice == each for each in FILE_CHOICES)) for choice in choices]
    return np.array(rows, np.float32)

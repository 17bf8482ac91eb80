"""The comparison of learners as a table and a plot."""

import io
import statistics
from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from msgspec import Struct

from passopt.bench.results import markdown_table

RANDOM, SHIPPED = "random", "shipped policy"


class Conditions(Struct, frozen=True):
    """Only runs under equal conditions are compared."""

    engine: str
    target: str
    corpus: str  # a digest
    steps: int
    shipped: str  # the policy's identity; it gives the actions too


class LearnerRun(Struct, frozen=True):
    conditions: Conditions
    name: str
    seed: int
    gain: float  # of the last policy, on the development functions
    functions: int
    tries: int
    curve: tuple[float, ...] = ()  # a training episode's mean gain, in equal parts of the run
    cpu_seconds: float = 0.0  # of the trainer's process


def _by_name(runs: Sequence[LearnerRun]) -> dict[str, list[LearnerRun]]:
    return {name: [run for run in runs if run.name == name] for name in dict.fromkeys(run.name for run in runs)}


def _row(name: str, runs: Sequence[LearnerRun]) -> list[object]:
    gains, trained = [run.gain for run in runs], name not in (RANDOM, SHIPPED)
    return [
        *(name, f"{statistics.mean(gains):.2%}", f"{min(gains):.2%} to {max(gains):.2%}" if runs[1:] else "-"),
        *(len(runs), f"{statistics.mean(run.cpu_seconds for run in runs):.0f}" if trained else "-"),
    ]


def learner_table(runs: Sequence[LearnerRun]) -> str:
    first = runs[0]
    legend = (
        f"Each run takes {first.conditions.steps:,} environment steps from fresh weights on {first.conditions.target}. "
        f"Gain is that of its last policy, by total bytes, at {first.tries} tries on each of {first.functions} small "
        "development functions, averaged over seeds. CPU is the trainer's for one run, without the compiler's."
    )
    rows = [_row(name, own) for name, own in _by_name(runs).items()]
    return f"{legend}\n\n{markdown_table(('learner', 'gain', 'spread', 'seeds', 'CPU s'), rows)}"


def plot_learners(runs: Sequence[LearnerRun]) -> bytes:
    """A PNG: the training curves, and beside them each seed's gain."""
    figure, groups = Figure(figsize=(10, 3.9), dpi=120, layout="constrained"), _by_name(runs)
    curves, gains = figure.subplots(1, 2)
    for row, own in enumerate(groups.values()):
        colour = colormaps["tab10"](row % 10) if own[0].curve else "black"
        gains.plot([run.gain for run in own], [row] * len(own), "o", color=colour, alpha=0.7)
        if parts := len(own[0].curve):
            middles = (np.arange(parts) + 0.5) * own[0].conditions.steps / parts
            curves.plot(middles, np.mean([run.curve for run in own], axis=0), color=colour)
    curves.set(xlabel="environment steps", ylabel="gain of a training episode, exploring")
    curves.yaxis.set_major_formatter(PercentFormatter(1))
    gains.set_yticks(range(len(groups)), list(groups))
    gains.set(xlabel="development gain, a dot for each seed", ylim=(len(groups) - 0.5, -0.5))
    gains.xaxis.set_major_formatter(PercentFormatter(1))
    for axes in (curves, gains):
        axes.grid(color="#E5E5E5")
        axes.spines[["top", "right"]].set_visible(False)
    image = io.BytesIO()
    figure.savefig(image, format="png")
    return image.getvalue()

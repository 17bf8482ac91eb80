"""Gain against tries, with a panel for each target."""

import io
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from passopt.bench.comparisons import METHODS, Comparison

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072B2", "#777777", "#E69F00", "#009E73", "#CC79A7", "#D55E00")
_MARKERS = "osv^DP"


def _draw(axes: Axes, comparison: Comparison) -> None:
    for method, colour, marker in zip(METHODS, _COLOURS, _MARKERS, strict=True):
        if cells := [cell for cell in comparison.cells if cell.method == method]:
            below = [max(0, cell.gain - min(cell.seed_gains.values())) for cell in cells]
            above = [max(0, max(cell.seed_gains.values()) - cell.gain) for cell in cells]
            axes.errorbar(
                [cell.budget for cell in cells],
                [cell.gain for cell in cells],
                [below, above],
                label=method,
                color=colour,
                marker=marker,
                markersize=5,
                linewidth=2.4 if method == "policy" else 1.2,
                elinewidth=0.8,
                zorder=3 if method == "policy" else 2,
            )
    budgets = sorted({cell.budget for cell in comparison.cells})
    axes.set_xscale("log")
    axes.set_xticks(budgets, [str(budget) for budget in budgets])
    axes.minorticks_off()
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(title=f"{comparison.target} ({len(comparison.files)} files)", xlabel="tries for each function")
    axes.grid(axis="y", color="#E5E5E5")
    axes.spines[["top", "right"]].set_visible(False)


def plot_gains(comparisons: Sequence[Comparison]) -> bytes:
    """Return a PNG. For each target it shows the comparison with the most budgets, and then the most files."""
    ranked = sorted(reversed(comparisons), key=lambda each: (len({c.budget for c in each.cells}), len(each.files)))
    best = {each.target: each for each in ranked}
    shown = [best[target] for target in dict.fromkeys(each.target for each in comparisons)]
    figure = Figure(figsize=(2 + 3.6 * len(shown), 3.8), dpi=130, layout="constrained")
    panels = figure.subplots(1, len(shown), sharey=True, squeeze=False)[0]
    for axes, comparison in zip(panels, shown, strict=True):
        _draw(axes, comparison)
    panels[0].set_ylim(0, 1.05 * panels[0].get_ylim()[1])
    panels[0].set_ylabel("smaller than clang -Oz")
    lines = {container.get_label(): container for axes in panels for container in axes.containers}
    figure.legend(handles=list(lines.values()), loc="outside right center", frameon=False)
    image = io.BytesIO()
    figure.savefig(image, format="png")
    return image.getvalue()

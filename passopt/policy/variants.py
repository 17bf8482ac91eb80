"""The ways to compile one function, and what the function advisor sees of each."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from passopt.catalogue import FUNCTION_PASSES, Passes
from passopt.engines.features import FEATURE_NAMES
from passopt.engines.interface import Look
from passopt.levers.skipped_passes import SKIPPABLE
from passopt.policy.episode import ARCHITECTURES, Episode
from passopt.policy.machine_features import BRANCHES, FRAME, MACHINE_FEATURE_NAMES, PREDICATED

Floats = NDArray[np.float32]

FRAME_POINTER = "frame pointer"
SWITCHES = (*SKIPPABLE, FRAME_POINTER)  # what one function can have on or off in the code generator

_SHOWN = (
    *FEATURE_NAMES[: FEATURE_NAMES.index("op_ret") + 1],
    *("op_switch", "op_invoke", "op_alloca", "op_load", "op_store", "op_getelementptr", "op_phi", "op_select"),
    *("op_call", "op_fmul", "op_mul", "conditional_branches", "global_uses", "volatile_accesses", "wide_values"),
)
_SHOWN_AT = [FEATURE_NAMES.index(name) for name in _SHOWN]
_CONDITIONS = [FEATURE_NAMES.index(name) for name in ("conditional_branches", "switch_cases")]
_SELECTS = FEATURE_NAMES.index("op_select")
_PLACES = {name: at for at, name in enumerate(FUNCTION_PASSES)}

VARIANT_FEATURE_NAMES = (
    *ARCHITECTURES,
    *("optimised", "measured", "refused", "steps", "steps_since_gain", "in_baseline", "code_over_baseline"),
    *("unwind_share", "frame_over_baseline", "branches_over_baseline", "predicated_over_baseline"),
    *_SHOWN,
    *(f"baseline_{name}" for name in MACHINE_FEATURE_NAMES),
    *(f"machine_{name}" for name in MACHINE_FEATURE_NAMES),
    *(f"has_{name}" for name in SWITCHES),
    *("same_ir", "conditions_over_baseline", "selects_over_baseline", "more_conditions", "fewer_selects"),
    *(f"toggles_{name}" for name in SWITCHES),
    *(f"change_in_{name}" for name in FEATURE_NAMES),
    *(f"more_runs_of_{name}" for name in FUNCTION_PASSES),
)


@dataclass(frozen=True)
class Variant:
    """A function's IR after a list of passes, and the code generator's switches for it."""

    passes: Passes
    look: Look
    switches: tuple[str, ...]
    action: int | None = None  # that proposed the list
    priority: float = 0.0  # of that proposal

    @cached_property
    def counts(self) -> Floats:
        return np.array(self.look.features, np.float32)

    @cached_property
    def runs(self) -> Floats:
        """How often the list has each pass of the catalogue."""
        places = [_PLACES[name] for name in self.passes if name in _PLACES]
        return np.bincount(places, minlength=len(_PLACES)).astype(np.float32)


def _densities(machine: Floats) -> Floats:
    """Return the counts for a hundred operations, but the operations and the frame as they are, on a log scale."""
    scaled = 100 * machine / (machine[1] + 10)
    scaled[1 : FRAME + 1] = machine[1 : FRAME + 1]
    return np.asarray(np.log1p(scaled), np.float32)


def variant_observations(
    episode: Episode, reference: Variant, variants: list[Variant], baseline: Floats, machine: Floats
) -> Floats:
    """Return a row for each of `variants`, as a change to `reference`.

    `machine` has the features of the function's best code so far, or else of the last that was refused, if any.
    """
    task, current = episode.task, episode.current
    over = (machine - baseline) * bool(machine.any() and baseline.any())
    state = (
        *(task.architecture == name for name in ARCHITECTURES),
        *(task.optimised, current is not None, episode.steps > 0 and not current),
        *(math.log1p(min(episode.steps, 24)), math.log1p(min(episode.steps_since_gain, 12)), baseline.any()),
        np.clip(10 * over[0] / max(1, baseline[0]), -3, 3),
        1 - current.code / max(1, current.size) if current else 0.0,
        *np.arcsinh(over[[FRAME, BRANCHES, PREDICATED]]),
        *np.log1p(reference.counts[_SHOWN_AT]),
        *_densities(baseline),
        *_densities(machine),
        *(name in reference.switches for name in SWITCHES),
    )
    counts = np.array([each.counts for each in variants])
    change, known = counts - reference.counts, baseline.any()
    columns = (
        np.tile(np.array(state, np.float32), (len(variants), 1)),
        [each.look.digest == reference.look.digest for each in variants],
        known * np.arcsinh(counts[:, _CONDITIONS].sum(axis=1) - baseline[BRANCHES]),
        known * np.arcsinh(counts[:, _SELECTS] - baseline[PREDICATED]),
        np.sign(change[:, _CONDITIONS[0]]),
        -np.sign(change[:, _SELECTS]),
        [[(name in each.switches) - (name in reference.switches) for name in SWITCHES] for each in variants],
        np.arcsinh(50 * change / (reference.counts[0] + 40)),
        np.sign([each.runs - reference.runs for each in variants]),
    )
    return np.column_stack(columns).astype(np.float32)

"""OpenTuner's default ensemble as a control: a tuner for each function, over a mined list and edits of it."""

import logging
import random
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import opentuner
from opentuner.api import TuningRunManager
from opentuner.measurement.interface import DefaultMeasurementInterface
from opentuner.search.manipulator import ConfigurationManipulator, EnumParameter

from passopt.bench.controls import FOUNDERS, founding, last_size, open_actions
from passopt.catalogue import Passes
from passopt.policy.actions import MAX_PASSES, STOP
from passopt.policy.episode import Episode
from passopt.policy.proposers import Proposal, RandomProposer, fading_priority

_EDITS = tuple(f"edit{number}" for number in range(8))
_REPEATS_BEFORE_GIVING_UP = 50

opentuner.tuningrunmain.init_logging = lambda: None  # it would write opentuner.log into the working folder
logging.getLogger("opentuner").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", module="opentuner")


def _tuner(starts: Sequence[int], edits: Sequence[int]) -> Any:
    space = ConfigurationManipulator([EnumParameter("start", starts), *(EnumParameter(name, edits) for name in _EDITS)])
    arguments = opentuner.default_argparser().parse_args(["--database=sqlite://", "--parallelism=1", "--no-dups"])
    interface = DefaultMeasurementInterface(args=arguments, manipulator=space, project_name="passopt")
    interface.seed_configurations = lambda: [
        {"start": start, **dict.fromkeys(_EDITS, STOP)} for start in reversed(starts[:FOUNDERS])
    ]
    return TuningRunManager(interface, arguments)


@dataclass(frozen=True)
class OpenTunerProposer(RandomProposer):
    """Proposes OpenTuner's configurations. One whose list has been tried is answered from memory, at no cost."""

    def proposals(self, episode: Episode, rng: np.random.Generator) -> Iterator[Proposal]:
        measured = [int(i) for i in self.actions.starts if episode.current and self.actions[i].passes == episode.passes]
        starts = list(dict.fromkeys(measured + open_actions(episode, "start")))
        additions = open_actions(episode, "prepend", "insert", "append")
        drops = [int(action) for action in self.actions.drop_indices]
        sizes: dict[Passes, float] = {}
        yield from founding(episode, sizes)  # a tuner is slow to make, and most functions get no further
        tuner, repeats = _tuner(starts, [STOP, *drops, *additions]), 0
        try:
            while (repeats := repeats + 1) < _REPEATS_BEFORE_GIVING_UP:
                random.seed(int(rng.integers(1 << 32)))  # OpenTuner draws from the global generator
                if (wanted := tuner.get_next_desired_result()) is None:
                    continue
                if (passes := self._passes(wanted.configuration.data)) not in sizes:
                    yield Proposal(passes, fading_priority(episode))
                    sizes[passes], repeats = last_size(episode), 0
                tuner.report_result(wanted, opentuner.Result(time=sizes[passes]))
        finally:
            tuner.session.close()
            tuner.engine.dispose()

    def _passes(self, configuration: Mapping[str, int]) -> Passes:
        passes: Passes = ()
        for name in ("start", *_EDITS):
            passes = self.actions[configuration[name]].apply(passes)
        return passes[:MAX_PASSES]

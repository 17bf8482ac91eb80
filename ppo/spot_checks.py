"""A share of a remote server's episodes is compiled again here, and a server that disagrees is dropped."""

import random
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from env_service.client import Client
from env_service.connection import StatusError
from env_service.replies import Description, FunctionState
from passopt.policy.network import Policy
from ppo.console import TROUBLE, say
from ppo.endpoint import Endpoint
from ppo.fleet import Fleet, Result, ServerLost
from ppo.witness import Disagreement, Transcript, Witness

USUAL_SHARE = 0.05
FIRST_CHECKED = 4  # a server that is plainly wrong goes before anything is learned from it
_DOUBTS_ALLOWED, _DOUBTFUL_SHARE = 3, 0.01  # or a server could hide behind functions that cannot be checked
_BY_THE_MACHINE = ("timeout", "memory")  # failures that honest machines differ in
_TOLERANCE = 1e-4  # processors round logarithms differently


def setup_of(served: Description) -> str:
    """Servers that agree in this give the same episodes."""
    return f"passopt {served.version[:40]!r} with {served.engine[:40]!r} of LLVM {served.llvm_version[:40]!r}"


def _compare(claimed: FunctionState, true: FunctionState, moment: str) -> None:
    if (claimed.baseline_cost, claimed.cost) != (true.baseline_cost, true.cost):
        sizes = (f"{state.cost} of {state.baseline_cost} bytes" for state in (claimed, true))
        raise Disagreement(f"{moment} it gave {', and the compiler here '.join(sizes)}")
    if claimed.failure != true.failure or not np.array_equal(claimed.mask, true.mask):
        raise Disagreement(f"{moment} it gave another mask or failure than the compiler here")
    if not np.allclose(claimed.observation, true.observation, rtol=0, atol=_TOLERANCE):
        raise Disagreement(f"{moment} it gave another observation than the compiler here")


def _redo(client: Client, transcript: Transcript) -> str | None:
    """Raises Disagreement, or gives the reason why the episode could not be judged."""
    (first,) = transcript.opened.functions
    try:
        opened = client.reset(0, "training", transcript.length, transcript.keep_best, task=transcript.opened.task)
    except StatusError as error:
        if error.status in ("INVALID_ARGUMENT", "RESOURCE_EXHAUSTED"):
            return str(error).partition(": ")[2]
        raise
    try:
        _compare(first, opened.functions[0], f"at the start of {first.name[:60]!r}")
        for number, (action, claimed) in enumerate(transcript.steps, 1):
            if claimed.failure in _BY_THE_MACHINE and number == len(transcript.steps):
                break  # nothing was gained or learned by it
            true = client.step(opened.episode_id, action)
            if true.failure != claimed.failure and {true.failure, claimed.failure}.intersection(_BY_THE_MACHINE):
                return "a try ran out of time or memory on one machine only"
            _compare(claimed.functions[0], true.functions[0], f"in step {number} of {first.name[:60]!r}")
        return None
    finally:
        client.close_episode(opened.episode_id)


@dataclass
class Tally:
    episodes: int = 0  # that were handed on
    unchecked: int = 0  # of those: not compiled here, or with no verdict
    checked: int = 0
    doubtful: int = 0  # of the checked: no verdict


class CheckedServer:
    """A member of a fleet. `judge` has the same setup; unless checks are `required`, an older server is let off."""

    def __init__(self, endpoint: Endpoint, judge: Fleet, policy: Policy, share: float, required: bool) -> None:
        self._endpoint, self._judge, self._policy, self._share = endpoint, judge, policy, share
        self._setup, self._must_show, self._let_off = setup_of(endpoint.description), required, False
        self.name, self.width, self.tally = endpoint.name, endpoint.width, Tally()
        self.chance: random.Random = random.SystemRandom()  # not the run's seed, which the server could work out
        self.lied = False  # a server that comes back with another setup is dropped too, but has told no lie
        self._verdict: str | None = None
        self._lock = threading.Lock()

    @property
    def dropped(self) -> bool:
        return self._verdict is not None

    @property
    def trouble(self) -> str | None:
        return self._verdict or self._endpoint.trouble

    def run(self, job: Callable[..., Result], arguments: Sequence[object]) -> Result:
        def witnessed(client: Client) -> tuple[Result, Witness]:
            witness = Witness(client, self._policy)
            return job(cast(Client, witness), *arguments), witness

        verified = 0
        try:
            result, witness = self._endpoint.run(witnessed, ())
            if (setup := setup_of(self._endpoint.description)) != self._setup:
                self._drop(f"it came back as {setup}")
                raise ServerLost(self._verdict)
            played = [transcript for transcript in witness.transcripts if transcript.steps]
            for transcript in filter(self._shows_its_function, played):
                if self.tally.checked < FIRST_CHECKED or self.chance.random() < self._share:
                    verified += self._check(transcript)
        except Disagreement as disagreement:
            self.lied = True
            self._drop(str(disagreement))
            raise ServerLost(self._verdict) from disagreement
        with self._lock:
            self.tally.episodes += len(played)
            self.tally.unchecked += len(played) - verified
        return result

    def _shows_its_function(self, transcript: Transcript) -> bool:
        with self._lock:
            if transcript.opened.task is not None:
                self._must_show = True
                return True
            if self._must_show:
                raise Disagreement(
                    "it did not send an episode's function, which for another user it does only with a token"
                )
            if not self._let_off:
                self._let_off = True
                say(f"{self.name} is not checked: it is older, or shows its functions only for a token", TROUBLE)
            return False

    def _check(self, transcript: Transcript) -> bool:
        """Return whether the episode was found true. Raises Disagreement if it is false."""
        doubt, tally = self._judge.run(_redo, transcript), self.tally
        with self._lock:
            tally.checked, tally.doubtful = tally.checked + 1, tally.doubtful + bool(doubt)
            if tally.doubtful > _DOUBTS_ALLOWED + _DOUBTFUL_SHARE * tally.checked:
                raise Disagreement(
                    f"{tally.doubtful} of {tally.checked} checks gave no verdict (the last: {doubt}), "
                    "as on code that cannot be checked; --check-share 0 trusts the server"
                )
        return not doubt

    def _drop(self, reason: str) -> None:
        with self._lock:
            if self._verdict:
                return
            self._verdict = f"{self.name} failed a spot check: {reason}"
        say(f"dropped: {self._verdict}. Its waiting episodes are thrown away", TROUBLE)

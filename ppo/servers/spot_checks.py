"""A share of a remote server's episodes is compiled again on a reference server here.

A server that disagrees is dropped, and all that the run may have learned from it is undone.
"""

import hashlib
import math
import random
import shutil
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np

from env_service.client import Client, Description, FunctionState, ResetResult, StatusError, StepResult
from passopt.cluster.setups import ToolchainSpec, server_options
from passopt.errors import ServerError, ToolchainError
from passopt.policy.actions import STOP
from passopt.policy.network import Policy
from ppo.checkpoint import Checkpoint, Logdir
from ppo.console import TROUBLE, say
from ppo.servers.endpoint import Endpoint, own_server
from ppo.servers.pool import PoolMember, Result, ServerLost, ServerPool

_LARGEST_FEATURE = 100.0  # they are logarithms and shares
_FAILURES = (None, "crash", "timeout", "memory", "error")
USUAL_SHARE = 0.05
FIRST_CHECKED = 4  # a server that is plainly wrong goes before anything is learned from it
_INCONCLUSIVE_ALLOWED, _INCONCLUSIVE_SHARE = 3, 0.01  # or a server could hide behind functions that cannot be checked
_BY_THE_MACHINE = ("timeout", "memory")  # failures that honest machines differ in
_TOLERANCE = 1e-4  # processors round logarithms differently


class Disagreement(Exception):
    """What a server said is not what the compiler does."""


@dataclass(frozen=True)
class Transcript:
    """One episode as a server reported it."""

    length: int
    keep_best: bool
    opened: ResetResult
    steps: list[tuple[int, StepResult]] = field(default_factory=list)


class RecordingClient:
    """Stands in for an untrusted server's client during one job: it records episodes, and refuses impossible replies.

    Every reset asks for the function, so the server cannot tell which episodes will be checked.
    """

    def __init__(self, client: Client, policy: Policy) -> None:
        self._client, self._policy = client, policy
        self.transcripts: list[Transcript] = []
        self._open: dict[str, Transcript] = {}

    def reset(self, seed: int, split: str, length: int, keep_best: bool = True, **options: Any) -> ResetResult:
        try:
            opened = self._client.reset(seed, split, length, keep_best, include_task=True, **options)
        except ValueError as error:
            raise Disagreement("an observation is not a list of numbers") from error
        state = self._plausible(opened.functions)
        if opened.episode_id in self._open or state.reward:
            raise Disagreement("a new episode had already begun")
        self._open[opened.episode_id] = transcript = Transcript(length, keep_best, opened)
        self.transcripts.append(transcript)
        return opened

    def step(self, episode_id: str, action: int) -> StepResult:
        transcript = self._open[episode_id]
        try:
            result = self._client.step(episode_id, action)
        except ValueError as error:
            raise Disagreement("an observation is not a list of numbers") from error
        (before,) = (transcript.steps[-1][1] if transcript.steps else transcript.opened).functions
        after = self._plausible(result.functions)
        if after.baseline_cost != before.baseline_cost or result.speedup or result.terminated != (action == STOP):
            raise Disagreement("a step does not follow from the one before")
        if not math.isclose(after.reward, (before.cost - after.cost) / max(1, after.baseline_cost), abs_tol=1e-9):
            raise Disagreement("a reward is not the change in cost")
        transcript.steps.append((action, result))
        return result

    def close_episode(self, episode_id: str) -> None:
        self._client.close_episode(episode_id)

    def _plausible(self, states: tuple[FunctionState, ...]) -> FunctionState:
        shapes = [(len(state.observation), len(state.mask)) for state in states]
        if shapes != [(len(self._policy.features), len(self._policy.action_names))]:
            raise Disagreement("a reply does not have the shape that the server described")
        if not (np.abs(states[0].observation) < _LARGEST_FEATURE).all() or states[0].failure not in _FAILURES:
            raise Disagreement("a reply has values that no function has")
        return states[0]


def setup_of(served: Description) -> str:
    """Describe the versions that two servers must share to give the same episodes."""
    return f"passopt {served.version[:40]!r} with {served.engine[:40]!r} of LLVM {served.llvm_version[:40]!r}"


def _compare(claimed: FunctionState, true: FunctionState, moment: str) -> None:
    if (claimed.baseline_cost, claimed.cost) != (true.baseline_cost, true.cost):
        sizes = (f"{state.cost} of {state.baseline_cost} bytes" for state in (claimed, true))
        raise Disagreement(f"{moment} it gave {', and the compiler here '.join(sizes)}")
    if claimed.failure != true.failure or not np.array_equal(claimed.mask, true.mask):
        raise Disagreement(f"{moment} it gave another mask or failure than the compiler here")
    if not np.allclose(claimed.observation, true.observation, rtol=0, atol=_TOLERANCE):
        raise Disagreement(f"{moment} it gave another observation than the compiler here")


def _recompile(client: Client, transcript: Transcript) -> str | None:
    """Play `transcript` again. Raise Disagreement if it differs, or return the reason if it cannot be checked."""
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
class CheckCounts:
    """Counts of one server's episodes."""

    episodes: int = 0  # that were handed on
    unchecked: int = 0  # of those: not compiled here, or with no verdict
    checked: int = 0
    inconclusive: int = 0  # of the checked: no verdict


class CheckedServer:
    """A pool member that has a `share` of its episodes played again on `reference`, which has the same setup.

    Unless checks are `required`, a server that never sends its functions is used after a warning.
    """

    def __init__(self, endpoint: Endpoint, reference: ServerPool, policy: Policy, share: float, required: bool) -> None:
        self._endpoint, self._reference, self._policy, self._share = endpoint, reference, policy, share
        self._setup, self._must_show, self._warned = setup_of(endpoint.description), required, False
        self.name, self.width, self.tally = endpoint.name, endpoint.width, CheckCounts()
        self.chance: random.Random = random.SystemRandom()  # not the run's seed, which the server could work out
        self.disagreed = False  # a server that comes back with another setup is dropped too, but gave no false reply
        self._dropped_for: str | None = None
        self._lock = threading.Lock()

    @property
    def dropped(self) -> bool:
        return self._dropped_for is not None

    @property
    def trouble(self) -> str | None:
        return self._dropped_for or self._endpoint.trouble

    def run(self, job: Callable[..., Result], arguments: Sequence[object]) -> Result:
        def recorded(client: Client) -> tuple[Result, RecordingClient]:
            recorder = RecordingClient(client, self._policy)
            return job(cast(Client, recorder), *arguments), recorder

        verified = 0
        try:
            result, recorder = self._endpoint.run(recorded, ())
            if (setup := setup_of(self._endpoint.description)) != self._setup:
                self._drop(f"it came back as {setup}")
                raise ServerLost(self._dropped_for)
            played = [transcript for transcript in recorder.transcripts if transcript.steps]
            for transcript in filter(self._shows_its_function, played):
                if self.tally.checked < FIRST_CHECKED or self.chance.random() < self._share:
                    verified += self._check(transcript)
        except Disagreement as disagreement:
            self.disagreed = True
            self._drop(str(disagreement))
            raise ServerLost(self._dropped_for) from disagreement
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
            if not self._warned:
                self._warned = True
                say(f"{self.name} is not checked: it is older, or shows its functions only for a token", TROUBLE)
            return False

    def _check(self, transcript: Transcript) -> bool:
        """Return whether the episode was found true. Raises Disagreement if it is false."""
        obstacle, tally = self._reference.run(_recompile, transcript), self.tally
        with self._lock:
            tally.checked, tally.inconclusive = tally.checked + 1, tally.inconclusive + bool(obstacle)
            if tally.inconclusive > _INCONCLUSIVE_ALLOWED + _INCONCLUSIVE_SHARE * tally.checked:
                raise Disagreement(
                    f"{tally.inconclusive} of {tally.checked} checks gave no verdict (the last: {obstacle}), "
                    "as on code that cannot be checked; --check-share 0 trusts the server"
                )
        return not obstacle

    def _drop(self, reason: str) -> None:
        with self._lock:
            if self._dropped_for:
                return
            self._dropped_for = f"{self.name} failed a spot check: {reason}"
        say(f"dropped: {self._dropped_for}. Its waiting episodes are thrown away", TROUBLE)


def _reference_server(served: Description, policy: Policy, stack: ExitStack) -> ServerPool:
    """Start a server here with the setup of `served`. Raise ToolchainError if it would give other episodes."""
    if policy.is_advisor:
        raise ToolchainError("an advisor's episodes cannot be played again elsewhere")
    if policy.objective != "size":
        raise ToolchainError("no two machines time a program alike")
    try:
        toolchain = ToolchainSpec(served.engine, served.compiler.rpartition(" ")[2]).toolchain()
    except ToolchainError as error:
        raise ToolchainError(f"it is {setup_of(served)}, and this machine lacks that LLVM") from error
    server = stack.enter_context(own_server("the server for spot checks", policy, **server_options(toolchain)))
    if setup_of(server.description) != setup_of(served):
        raise ToolchainError(f"it is {setup_of(served)}, and this is {setup_of(server.description)}")
    return stack.enter_context(ServerPool([server]))


def with_spot_checks(
    endpoints: Sequence[Endpoint], policy: Policy, share: float | None, stack: ExitStack
) -> list[PoolMember]:
    """Wrap each endpoint in checks. One that cannot be checked is refused if `share` is given, else warned about."""
    references, members = dict[str, ServerPool](), list[PoolMember]()
    for endpoint in endpoints:
        setup = setup_of(endpoint.description)
        try:
            if setup not in references:
                references[setup] = _reference_server(endpoint.description, policy, stack)
        except ToolchainError as error:
            if share:
                raise ServerError(f"{endpoint.name} cannot be checked: {error}. --check-share 0 trusts it") from error
            say(f"{endpoint.name} is not checked: {error}", TROUBLE)
            members.append(endpoint)
        else:
            members.append(
                CheckedServer(endpoint, references[setup], policy, share or USUAL_SHARE, required=bool(share))
            )
    return members


class RollbackNeeded(Exception):
    """The run has learned from a server that failed a spot check, and must go back before it goes on."""


class Rollback:
    """Keeps a snapshot of the run from before each server's first unchecked episode, on disk as runs are resumed."""

    def __init__(self, logdir: Logdir, pool: ServerPool) -> None:
        self._logdir, self._root = logdir, logdir.path / "rollback"
        self._servers = [member for member in pool.members if isinstance(member, CheckedServer)]
        if not logdir.has_checkpoint:  # they are of a run that the user has deleted
            shutil.rmtree(self._root, ignore_errors=True)

    def guard(self, state: Checkpoint, best: Policy | None) -> None:
        """Take any snapshot that is due, before episodes change `state` or `best`, or raise RollbackNeeded."""
        for server in self._servers:
            if server.tally.unchecked and not (snapshot := self._snapshot(server)).has_checkpoint:
                snapshot.save_whole(state, best)
        if any(server.disagreed and self._snapshot(server).has_checkpoint for server in self._servers):
            raise RollbackNeeded

    def go_back(self) -> Checkpoint | None:
        """If the run has learned from a server that failed a check, restore its folder and return the state there."""
        failed = [server for server in self._servers if server.disagreed]
        self._servers = [server for server in self._servers if server not in failed]
        found = [(state, snapshot) for snapshot in map(self._snapshot, failed) if (state := snapshot.checkpoint())]
        if not found:
            return None
        state, snapshot = min(found, key=lambda pair: pair[0].progress.steps)
        if latest := self._logdir.checkpoint():
            latest.save(self._logdir.path / "discarded.npz")
            state = replace(state, config=latest.config)
        self._logdir.save_whole(state, snapshot.best())
        for other in (Logdir(path, self._logdir.unchecked) for path in self._root.iterdir()):
            # A later snapshot has learned from the dropped server too.
            if (theirs := other.checkpoint()) and theirs.progress.steps > state.progress.steps:
                other.save_whole(state, snapshot.best())
        for _, used in found:
            shutil.rmtree(used.path, ignore_errors=True)
        say(f"went back to step {state.progress.steps}, before the first unchecked episode of that server", TROUBLE)
        return state

    def _snapshot(self, server: CheckedServer) -> Logdir:
        return Logdir(self._root / hashlib.sha256(server.name.encode()).hexdigest()[:16], self._logdir.unchecked)

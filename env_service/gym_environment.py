"""Gymnasium environments on the client. Importing this module registers them."""

import copy
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path
from typing import Any, ClassVar, Self, SupportsInt

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.utils import EzPickle
from numpy.typing import NDArray

from env_service.client import Client, Description, FunctionState, Graph, ResetResult, check_observations
from env_service.limits import DEFAULT_EPISODE_LENGTH
from env_service.local_server import local_server
from passopt.errors import InputError, ServerError

ENVIRONMENT_ID = "passopt/FunctionSize-v0"
_OBSERVATION_BOUND = 64.0  # every feature is a share, a flag or the logarithm of a count
_LARGEST = 2**31 - 1
_NO_EXPIRY = ("idle_seconds=999999999",)  # its one client may rest for any time, as in a notebook

Paths = Sequence[Path | str] | Path | str
Info = dict[str, Any]


class Code(spaces.Space[str | bytes]):
    """The space of all text, or of all bytes. Gymnasium's Text needs a longest length and an alphabet."""

    def __init__(self, kind: type[str] | type[bytes]) -> None:
        super().__init__()
        self.kind = kind

    def sample(self, mask: object = None, probability: object = None) -> str | bytes:
        text = self.np_random.bytes(8).hex()
        return text if self.kind is str else text.encode()

    def contains(self, x: object) -> bool:
        return isinstance(x, self.kind)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Code) and other.kind is self.kind


def _space_of(kind: str, description: Description) -> spaces.Space[Any]:
    """Return the space of one function's observation of this kind."""
    if kind == "features":
        return spaces.Box(-_OBSERVATION_BOUND, _OBSERVATION_BOUND, (len(description.feature_names),), np.float32)
    if kind == "autophase":
        return spaces.Box(0, _LARGEST, (len(description.autophase_names),), np.int64)
    if kind == "graph":
        return spaces.Graph(spaces.Box(-_LARGEST, _LARGEST, (5,), np.int32), spaces.Box(0, _LARGEST, (2,), np.int32))
    return Code(bytes if kind == "bitcode" else str)


def _in_space(value: object) -> object:
    """Return a copy of what the client gave, in the form that Gymnasium has for it."""
    if isinstance(value, Graph):
        return spaces.GraphInstance(value.nodes.copy(), value.edges[:, 2:].copy(), value.edges[:, :2].copy())
    return copy.copy(value)


def _listed(paths: Paths) -> Sequence[Path | str]:
    return [paths] if isinstance(paths, str | Path) else paths


class _Connection:
    """The client that an environment shares with its forks, and their own server. Both end with the last of them."""

    def __init__(self, address: str | None, server: AbstractContextManager[str]) -> None:
        self.users = weakref.WeakSet[object]()
        self.left: set[str] = set()  # episodes that nobody holds any more
        with ExitStack() as resources:
            self.client = resources.enter_context(Client(address or resources.enter_context(server)))
            self.description = self.client.describe()
            self.close = weakref.finalize(self, resources.pop_all().close)

    def close_left_episodes(self) -> None:
        while self.left:
            with suppress(ServerError):  # it expires by itself
                self.client.close_episode(self.left.pop())


class ServedEnv(gymnasium.Env[Any, SupportsInt], EzPickle):
    """What all the environments share: a server, an open episode, and forks. A pickled copy needs a reset."""

    _objectives: ClassVar[tuple[str, ...]]  # of the servers that it can use
    _purpose: ClassVar[dict[str, Any]] = {}  # of its own server
    _options: ClassVar[tuple[str, ...]]  # of reset

    def __init__(self, address: str | None, split: str, render_mode: str | None, **own_server: Any) -> None:
        if render_mode not in (None, *self.metadata["render_modes"]):
            raise InputError(f"the environment has no render mode {render_mode!r}")
        if address and (given := [name for name, value in own_server.items() if value]):
            raise InputError(f"the server at {address} has its own {' and '.join(given)}")
        self.render_mode, self._split = render_mode, split
        server = local_server(**own_server, **self._purpose, limits=_NO_EXPIRY)  # not started yet
        self._connection = _Connection(address, server)
        self._connection.users.add(self)
        self._client, self.description = self._connection.client, self._connection.description
        self._episode_id, self._running = "", False
        self._leave: weakref.finalize[..., Any] | None = None
        if (objective := self.description.objective) not in self._objectives:
            self.close()
            raise InputError(f"the server at {address} is for {objective}, not for {self._objectives[0]}")
        self.action_space = spaces.Discrete(len(self.description.action_names))
        self._mask = np.ones(len(self.description.action_names), np.bool_)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # EzPickle builds a second object, and would take the server down with it.
        type(self).__init__(self, *state["_ezpickle_args"], **state["_ezpickle_kwargs"])

    def action_masks(self) -> NDArray[np.bool_]:
        """Return which actions are legal now."""
        return self._mask.copy()

    def fork(self) -> Self:
        """Return a copy that goes on from here by itself, on the same server. Either may be closed first."""
        self._connection.close_left_episodes()
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _leave=None)
        twin._np_random, twin.action_space = copy.deepcopy((self._np_random, self.action_space))
        if self._episode_id:
            twin._hold(self._forked_episode())
        self._connection.users.add(twin)
        return twin

    def _forked_episode(self) -> str:
        return self._client.fork(self._episode_id)

    def _hold(self, episode_id: str) -> None:
        self._episode_id = episode_id
        # The collector may run in the middle of a call, so it makes none itself.
        self._leave = weakref.finalize(self, self._connection.left.add, episode_id)

    def _leave_episode(self) -> None:
        if self._leave:
            self._leave()
        self._episode_id, self._running = "", False

    def _open(self, options: dict[str, Any] | None, **rules: Any) -> ResetResult:
        """Leave the episode, and open the one that `options` name or else a random one."""
        for option in options or ():
            if option not in self._options:
                raise InputError(f"unknown option {option!r}: reset takes {' or '.join(self._options) or 'none'}")
        self._leave_episode()
        self._seed = int(self.np_random.integers(1 << 63))
        left = self._connection.left.copy()
        opened = self._client.reset(self._seed, self._split, keep_open=True, closing=left, **rules, **(options or {}))
        self._connection.left -= left
        self._hold(opened.episode_id)
        self._program, self._target, self._running = opened.program, opened.target, True
        return opened

    def _check_running(self) -> None:
        if not self._running:
            raise gymnasium.error.ResetNeeded("no episode is open: call reset")

    def _info(self) -> Info:
        # The mask is as Discrete.sample takes it.
        return {"action_mask": self._mask.astype(np.int8), "program": self._program, "target": self._target}

    def close(self) -> None:
        self._leave_episode()
        self._connection.close_left_episodes()
        self._connection.users.discard(self)
        if not self._connection.users:
            self._connection.close()


class PassesEnv(ServedEnv):
    """An action edits the list of passes of each function in the episode. A masked one only uses up a step."""

    metadata = {"render_modes": ["ansi"], "render_fps": 1}  # noqa: RUF012, as Gymnasium declares it
    _whole_program: ClassVar[bool]

    def __init__(
        self,
        address: str | None,
        split: str,
        length: int,
        keep_best: bool,
        observations: Sequence[str] | str,
        render_mode: str | None,
        **own_server: Any,
    ) -> None:
        self._kinds = (observations,) if isinstance(observations, str) else tuple(observations)
        check_observations(self._kinds)
        super().__init__(address, split, render_mode, **own_server)
        self._rules = {"length": length, "keep_best": keep_best, "whole_program": self._whole_program}
        self.states: tuple[FunctionState, ...] = ()
        self._seen: dict[str, list[object]] = {}  # of each function, since one last changed
        features = _space_of("features", self.description)
        more = {kind: _space_of(kind, self.description) for kind in self._kinds}
        if self._whole_program:
            more = {kind: spaces.Sequence(space) for kind, space in more.items()}
        self.observation_space = spaces.Dict({"features": features, **more}) if more else features

    def programs(self) -> list[str]:
        """Return the split's files, or for speed its workloads."""
        return self._client.programs(self._split)

    def _observe(self, kinds: Sequence[str]) -> dict[str, Any]:
        check_observations(kinds)
        if not self._episode_id:
            raise gymnasium.error.ResetNeeded("no episode is open: call reset")
        if missing := [kind for kind in kinds if kind not in self._seen]:
            found = self._client.observe(self._episode_id, *missing)
            self._seen = self._seen | {kind: [getattr(each, kind) for each in found] for kind in missing}
        values = {kind: tuple(map(_in_space, self._seen[kind])) for kind in kinds}
        return values if self._whole_program else {kind: each[0] for kind, each in values.items()}

    def observe(self, kind: str) -> Any:
        """Return one observation of the episode as it is now, even after its last step."""
        return self._observe([kind])[kind]

    def render(self) -> Any:
        """Return the IR as it is now, if the render mode is `ansi`."""
        if not self.render_mode:
            return None
        return "\n".join(self.observe("ir")) if self._whole_program else self.observe("ir")

    def _features(self) -> NDArray[np.float32]:
        raise NotImplementedError

    def _observation(self, states: tuple[FunctionState, ...]) -> Any:
        self.states = states if self._whole_program else states[:1]
        self._mask = np.any([state.mask for state in self.states], axis=0) if self._whole_program else states[0].mask
        return {"features": self._features(), **self._observe(self._kinds)} if self._kinds else self._features()

    def _info(self) -> Info:
        return super()._info() | {
            "baseline_cost": sum(state.baseline_cost for state in self.states),
            "cost": sum(state.cost for state in self.states),
            "changed": any(state.changed for state in self.states),
            "failure": next((state.failure for state in self.states if state.failure), ""),
        }

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        super().reset(seed=seed)
        states, self._seen = self._open(options, **self._rules).functions, {}
        return self._observation(states), self._info()

    def step(self, action: SupportsInt) -> tuple[Any, float, bool, bool, Info]:
        self._check_running()
        result = self._client.step(self._episode_id, int(action))
        self._running = not (result.terminated or result.truncated)
        if any(state.changed for state in result.functions):
            self._seen = {}
        observation, info = self._observation(result.functions), self._info()
        reward = sum(each.reward * (max(1, each.baseline_cost) / max(1, info["baseline_cost"])) for each in self.states)
        # For size the observation counts the steps left, so the limit is part of the task and no value lies beyond it.
        terminated = result.terminated or (result.truncated and self.description.objective == "size")
        return observation, reward, terminated, result.truncated and not terminated, info


class SizeEnv(PassesEnv):
    """Episodes on a corpus. Without `address` it starts a server of its own, for `corpus`, `policy` and `target`."""

    def __init__(
        self,
        address: str | None = None,
        *,
        split: str = "training",
        length: int = DEFAULT_EPISODE_LENGTH,
        keep_best: bool = True,
        observations: Sequence[str] | str = (),
        corpus: Paths = (),
        policy: Path | str | None = None,
        target: str | None = None,
        render_mode: str | None = None,
    ) -> None:
        server = {"corpus": _listed(corpus), "policy": policy, "target": target}
        rules = {"split": split, "length": length, "keep_best": keep_best, "observations": observations}
        EzPickle.__init__(self, address, render_mode=render_mode, **rules, **server)
        super().__init__(address, split, length, keep_best, observations, render_mode, **server)

    def functions(self) -> list[str]:
        """Return the split's functions, as the option `function` of `reset` takes them."""
        return self._client.functions(self._split)


class FunctionSizeEnv(SizeEnv):
    """An episode is one function, and the rewards add up to its gain in size."""

    _objectives, _options, _whole_program = ("size", "speed"), ("function",), False

    def _features(self) -> NDArray[np.float32]:
        return self.states[0].observation.copy()

    def _info(self) -> Info:
        return super()._info() | {"function": self.states[0].name, "passes": self.states[0].passes}


class ProgramEnv(PassesEnv):
    """An episode is several functions. Its features and reward are theirs, weighted by their baseline costs."""

    _whole_program = True

    def _features(self) -> NDArray[np.float32]:
        weights = [max(1, state.baseline_cost) for state in self.states]
        return np.asarray(np.average([state.observation for state in self.states], 0, weights), np.float32)

    def _info(self) -> Info:
        return super()._info() | {"functions": tuple(state.name for state in self.states)}


class ProgramSizeEnv(ProgramEnv, SizeEnv):
    """An episode is the functions of one file, and the rewards add up to their gain in size."""

    _objectives, _options = ("size",), ("program", "function")


class ProgramSpeedEnv(ProgramEnv):
    """An episode is the hot functions of one workload, and the rewards add up to the share of their time saved."""

    _objectives, _options = ("speed",), ("program",)
    _purpose: ClassVar = {"objective": "speed"}

    def __init__(
        self,
        address: str | None = None,
        *,
        split: str = "training",
        length: int = DEFAULT_EPISODE_LENGTH,
        keep_best: bool = True,
        observations: Sequence[str] | str = (),
        workloads: Paths = (),
        policy: Path | str | None = None,
        profiler: str | None = None,
        render_mode: str | None = None,
    ) -> None:
        server = {"workloads": _listed(workloads), "policy": policy, "profiler": profiler}
        rules = {"split": split, "length": length, "keep_best": keep_best, "observations": observations}
        EzPickle.__init__(self, address, render_mode=render_mode, **rules, **server)
        super().__init__(address, split, length, keep_best, observations, render_mode, **server)


class InliningEnv(ServedEnv):
    """An episode is one file, and a step leaves, tries or takes one change to the inliner's decisions.

    The server measures a round of changes together, so the step that ends a round earns the rewards of all of it.
    """

    _objectives, _options = ("inlining",), ()
    _purpose: ClassVar = {"advisor": "inlining"}

    def __init__(
        self,
        address: str | None = None,
        *,
        split: str = "training",
        corpus: Paths = (),
        target: str | None = None,
        render_mode: str | None = None,
    ) -> None:
        EzPickle.__init__(self, address, split=split, corpus=corpus, target=target)
        super().__init__(address, split, render_mode, corpus=_listed(corpus), target=target)
        self.observation_space = _space_of("features", self.description)
        self._candidates: tuple[FunctionState, ...] = ()  # of this round
        self._answers: tuple[int, ...] = ()  # to the first of them
        self._rounds: tuple[tuple[int, ...], ...] = ()  # the earlier answers
        self._tries = 0

    def _forked_episode(self) -> str:
        """Play the episode again up to here, since the server cannot copy it. It has kept the compiles."""
        episode_id = self._client.reset(self._seed, self._split, keep_open=True).episode_id
        for answers in self._rounds:
            self._client.advise(episode_id, answers)
        return episode_id

    def _next(self, rewards: tuple[float, ...] = (), failure: str | None = None) -> tuple[Any, Info]:
        """Return the observation of the next candidate, which is all zeros if there is none, and the info."""
        name, observation = "", np.zeros(len(self.description.feature_names), np.float32)
        if self._running:
            candidate = self._candidates[len(self._answers)]
            name, observation = candidate.name, candidate.observation.copy()
        details = {"candidate": name, "rewards": rewards, "tries": self._tries, "failure": failure or ""}
        return observation, self._info() | details

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        super().reset(seed=seed)
        self._candidates, self._answers, self._rounds, self._tries = self._open(options).functions, (), (), 0
        return self._next()

    def step(self, action: SupportsInt) -> tuple[Any, float, bool, bool, Info]:
        self._check_running()
        if int(action) not in range(len(self._mask)):  # the server would see it only when the round ends
            raise InputError(f"there is no action {action}: the last is {len(self._mask) - 1}")
        if len(answers := (*self._answers, int(action))) < len(self._candidates):
            self._answers = answers
            observation, info = self._next()
            return observation, 0.0, False, False, info
        result = self._client.advise(self._episode_id, answers)
        self._candidates, self._answers, self._rounds = result.functions, (), (*self._rounds, answers)
        self._running, self._tries = not result.terminated, result.tries
        observation, info = self._next(result.rewards, result.failure)
        return observation, float(sum(result.rewards)), result.terminated, False, info


for _id, _class in {
    ENVIRONMENT_ID: FunctionSizeEnv,
    "passopt/ProgramSize-v0": ProgramSizeEnv,
    "passopt/ProgramSpeed-v0": ProgramSpeedEnv,
    "passopt/Inlining-v0": InliningEnv,
}.items():
    # Gymnasium's passive checker fails in the next step if the first reset raises, as it does for a mistyped name.
    gymnasium.register(_id, entry_point=f"{__name__}:{_class.__name__}", disable_env_checker=True)

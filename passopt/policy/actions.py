"""Actions: each is one edit to a function's list of passes, and its name says all that it does.

stop             end the episode
start:PASSES     replace the list
prepend:PASSES   add at the front;  insert:PASSES  in the middle;  append:PASSES  at the end
drop:PASS        leave out the pass where it first stands
"""

import json
import warnings
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

import numpy as np
from numpy.typing import NDArray

from passopt import catalogue
from passopt.catalogue import Passes
from passopt.errors import InputError, LimitError
from passopt.policy.defaults import ProjectDefaults

STOP = 0
MAX_PASSES = 96  # in one function's list
MAX_ACTIONS = 10_000
_KINDS = ("start", "prepend", "insert", "append", "drop")


@dataclass(frozen=True)
class Action:
    """One edit to a list of passes. `kind` is `stop` or one of the five above."""

    kind: str
    passes: Passes = ()

    @property
    def name(self) -> str:
        return "stop" if self.kind == "stop" else f"{self.kind}:{','.join(self.passes)}"

    def without_withdrawn(self) -> "Action":
        """Return this action less its withdrawn passes. One that has no others stays as it is, to be masked."""
        return Action(self.kind, tuple(name for name in self.passes if name not in catalogue.WITHDRAWN) or self.passes)

    def apply(self, current: Passes) -> Passes:
        if self.kind == "start":
            return self.passes
        if self.kind == "drop" and self.passes[0] in current:
            at = current.index(self.passes[0])
            return current[:at] + current[at + 1 :]
        if self.kind in ("drop", "stop"):
            return current
        at = {"prepend": 0, "insert": len(current) // 2, "append": len(current)}[self.kind]
        return current[:at] + self.passes + current[at:]


# The edits for speed that are safe where no run of the program can check them.
# Most edits help now and then, and cost 20% or more elsewhere. These never cost a hot training function over 12%.
GENTLE_EDITS = frozenset(
    {
        *(Action("drop", (name,)) for name in ("jump-threading", "loop-load-elim", catalogue.CFG_COMMON)),
        *(Action("append", (option,)) for option in ("-slp-threshold=4", "-unswitch-threshold=400")),
        *(Action("insert", (name,)) for name in ("gvn-hoist", "slp-vectorizer", "loop-unroll<O3;partial;runtime>")),
    }
)


def parse_action(name: str, unchecked: bool = False) -> Action:
    """Return the action that `name` spells. Raises InputError, also for an unlisted pass unless `unchecked`."""
    if name == "stop":
        return Action("stop")
    kind, _, text = name.partition(":")
    passes = catalogue.split_pipeline(text)
    if kind not in _KINDS or (kind != "start" and not passes) or (kind == "drop" and len(passes) > 1):
        raise InputError(f"{name[:80]!r} is not an action")
    if not unchecked:
        catalogue.check_passes(passes, also=(*catalogue.WITHDRAWN, *catalogue.PASS_OPTIONS))
    return Action(kind, passes)


class ActionSet:
    """Actions in the order of a policy's outputs. `unchecked` lets in passes from outside the catalogue."""

    def __init__(self, names: Sequence[str], unchecked: bool = False, defaults: ProjectDefaults | None = None) -> None:
        if len(names) > MAX_ACTIONS:
            raise LimitError(f"{len(names)} actions are past the limit of {MAX_ACTIONS}")
        self.names, self.unchecked = tuple(names), unchecked
        self.defaults = (defaults or ProjectDefaults()).without_withdrawn()
        self.defaults.check()
        written = [parse_action(name, unchecked) for name in names]
        self.actions = tuple(action.without_withdrawn() for action in written)
        self.starts = np.array([index for index, action in enumerate(self.actions) if action.kind == "start"], int)
        if not names or names[STOP] != "stop" or not len(self.starts):
            raise InputError("the actions must begin with stop, and have a start")
        self.start_of = {self.actions[index].passes: int(index) for index in self.starts}
        self.drops = {action.passes[0]: index for index, action in enumerate(self.actions) if action.kind == "drop"}
        self.drop_indices = np.array(list(self.drops.values()), int)
        self.added_passes = np.array([0 if a.kind in ("start", "drop") else len(a.passes) for a in self.actions])
        for name in sorted({name for action in written for name in action.passes} & catalogue.WITHDRAWN.keys()):
            warnings.warn(f"the policy's {name} is left out: {catalogue.WITHDRAWN[name]}", stacklevel=2)

    def __len__(self) -> int:
        return len(self.actions)

    def __getitem__(self, index: int) -> Action:
        return self.actions[index]

    def available(self, engine_passes: Collection[str], any_pipeline: bool = False) -> NDArray[np.bool_]:
        """Return a mask of the actions that an engine can run. With `any_pipeline` it also runs a user's own text."""

        def runs(name: str) -> bool:
            if catalogue.is_listed(name) or name in catalogue.WITHDRAWN:
                return name in engine_passes
            return any_pipeline and (self.unchecked or name in catalogue.PASS_OPTIONS)

        return np.array([all(map(runs, action.passes)) for action in self.actions])

    @property
    def general(self) -> Passes:
        """The passes of the first start action, which are the best for a function of which nothing is known."""
        return self.actions[int(self.starts[0])].passes

    def with_pipelines(self, pipelines: Iterable[str]) -> "ActionSet":
        """Return these actions and more for a user's own pipelines, which are not checked against the catalogue."""
        own = [f"{kind}:{pipeline}" for pipeline in pipelines for kind in ("start", "prepend", "append")]
        return ActionSet(tuple(dict.fromkeys((*self.names, *own))), unchecked=True, defaults=self.defaults)


def action_names(starts: Iterable[Passes], fragments: Iterable[Passes] = ()) -> tuple[str, ...]:
    """Return the names of the catalogue's edits, with actions for mined whole lists and for short `fragments`."""
    fragments = (*catalogue.STOCK_PIECES.values(), *fragments)
    actions = [
        Action("stop"),
        *(Action("start", passes) for passes in (*starts, catalogue.STOCK, ())),
        *(Action(kind, (name,)) for kind in _KINDS[1:] for name in catalogue.FUNCTION_PASSES),
        *(Action(kind, fragment) for kind in ("prepend", "append") for fragment in fragments),
    ]
    return tuple(dict.fromkeys(action.name for action in actions))


@cache
def default_actions(objective: str = "size") -> ActionSet:
    """Return the actions of the shipped policy for `objective`, without loading its weights."""
    spec = files("passopt").joinpath(f"policies/{objective}/policy.json")
    return ActionSet(json.loads(spec.read_bytes())["actions"])

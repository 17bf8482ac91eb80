"""Searching on a shared server: it gets the IR and gives a plan, which is replayed and measured here.

The server is trusted with the code but not with the result, which passes every check that a local one does.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from passopt.compiler.flags import level_of
from passopt.compiler.unit import Unit
from passopt.engines.interface import EngineInfo
from passopt.engines.pool import EnginePool
from passopt.errors import InputError, ServerError
from passopt.objectives.objective import Objective
from passopt.plans.plan import parse_plan
from passopt.search.options import SearchOptions
from passopt.search.outcome import Outcome
from passopt.storage import parse_json

SERVED_OBJECTIVE = "size"


@dataclass(frozen=True)
class PlanRequest:
    """All that a shared server is told of a unit."""

    address: str
    engine: EngineInfo  # the server must have the same
    bitcode: bytes
    flags: tuple[str, ...]
    excluded: tuple[str, ...]
    options: SearchOptions


@dataclass(frozen=True)
class PlanReply:
    """A shared server's plan as JSON, and what its search spent."""

    plan: str
    fallback: str | None
    tries: int
    timeouts: int


class ServerAway(ServerError):
    """The server cannot be used at all, so no later unit is sent to it."""


AskServer = Callable[[PlanRequest], PlanReply]  # comes from the command, since this package has no gRPC


def symbols_of(unit: Unit, pool: EnginePool) -> set[str]:
    """Return every name of the unit's that an exclusion might match."""
    return {function.name for function in pool.survey(unit.bitcode)} | unit.baseline.defined.keys()


class SharedServer:
    """A `passopt serve` that searches in this machine's place. `warn` hears why it does not."""

    def __init__(self, address: str, ask: AskServer, warn: Callable[[str], object]) -> None:
        self.address, self._ask, self._warn = address, ask, warn
        self._away = False

    def give_up(self, reason: str) -> None:
        """Send the server no more units, and say why once."""
        if not self._away:
            self._away = True
            self._warn(f"working locally: {reason}")

    def search(self, objective: Objective) -> Outcome | None:
        """Return what the server's plan gives here, or warn and return None if the search must be done locally."""
        unit = objective.unit
        if objective.name != SERVED_OBJECTIVE:
            self.give_up(f"a shared server plans for {SERVED_OBJECTIVE} only")
        if self._away or not unit.baseline.functions:
            return None
        try:
            return self._search(objective)
        except ServerAway as error:
            self.give_up(str(error))
        except (ServerError, InputError) as error:
            self._warn(f"working locally on {unit.name}: {error}")
        return None

    def _search(self, objective: Objective) -> Outcome:
        unit, pool, options = objective.unit, objective.pool, objective.options

        def advance(spent: int, allowed: int) -> None:
            if pool.closed:  # Ctrl-C reaches the main thread alone, and a project's files each have their own
                raise KeyboardInterrupt
            if options.progress and allowed:
                options.progress(spent, allowed)

        if (level := level_of(unit.flags)) not in ("-Os", "-Oz"):
            raise ServerError(f"a server searches against -Os or -Oz, not {level}")
        excluded = tuple(sorted(filter(options.excluded, symbols_of(unit, pool)))) if options.excluded else ()
        asking = replace(options, progress=advance, keep_speed=objective.keeps_speed)
        reply = self._ask(PlanRequest(self.address, pool.info, unit.bitcode, unit.flags, excluded, asking))
        plan = parse_plan(parse_json(reply.plan, answer := f"the answer from {self.address}"), answer)
        if plan.objective != objective.name:
            raise ServerError(f"the server at {self.address} sent a plan that is not for {objective.name}")
        outcome = objective.replay(plan)
        if outcome.fallback and plan.stage:
            raise ServerError(f"the plan from {self.address} did not hold: {outcome.fallback}")
        fallback = outcome.fallback and (reply.fallback or outcome.fallback)
        return replace(outcome, fallback=fallback, tries=reply.tries, timeouts=reply.timeouts, stale=False)

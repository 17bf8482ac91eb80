"""Searching on a shared server: it gets the IR and gives a plan, which is replayed and measured here.

The server is trusted with the code but not with the result, which passes every check that a local one does.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace

from passopt.compiler.flags import level_of
from passopt.compiler.unit import Unit
from passopt.engines.interface import EngineInfo
from passopt.engines.pool import EnginePool
from passopt.errors import InputError, ServerError
from passopt.plans.plan import parse_plan
from passopt.search.options import SearchOptions
from passopt.search.outcome import Outcome
from passopt.search.replay import replay


@dataclass(frozen=True)
class PlanRequest:
    address: str
    engine: EngineInfo  # the server must have the same
    bitcode: bytes
    flags: tuple[str, ...]
    excluded: tuple[str, ...]
    options: SearchOptions


@dataclass(frozen=True)
class PlanReply:
    plan: str
    fallback: str | None
    tries: int
    timeouts: int


class ServerAway(ServerError):
    """It will do for no file, unlike a server that refuses one."""


AskServer = Callable[[PlanRequest], PlanReply]  # comes from the command, since this package has no gRPC


class SharedServer:
    def __init__(self, address: str, ask: AskServer, warn: Callable[[str], object]) -> None:
        self.address, self._ask, self._warn = address, ask, warn
        self._away = False

    def search(self, unit: Unit, pool: EnginePool, options: SearchOptions) -> Outcome | None:
        """None, after a warning, where the search must be done here."""
        if self._away or not unit.baseline.functions:
            return None
        try:
            return self._search(unit, pool, options)
        except ServerAway as error:
            self._away = True
            self._warn(f"working locally: {error}")
        except (ServerError, InputError) as error:
            self._warn(f"working locally on {unit.name}: {error}")
        return None

    def _search(self, unit: Unit, pool: EnginePool, options: SearchOptions) -> Outcome:
        def advance(spent: int, allowed: int) -> None:
            if pool.closed:  # Ctrl-C reaches the main thread alone, and a project's files each have their own
                raise KeyboardInterrupt
            if options.progress and allowed:
                options.progress(spent, allowed)

        if (level := level_of(unit.flags)) not in ("-Os", "-Oz"):
            raise ServerError(f"a server searches against -Os or -Oz, not {level}")
        names = {function.name for function in pool.survey(unit.bitcode)} if options.excluded else set()
        excluded = tuple(sorted(filter(options.excluded, names.union(unit.baseline.defined)))) if names else ()
        asking = replace(options, progress=advance)
        reply = self._ask(PlanRequest(self.address, pool.info, unit.bitcode, unit.flags, excluded, asking))
        try:
            plan = parse_plan(json.loads(reply.plan), "the server's answer")
        except (ValueError, RecursionError) as error:
            raise ServerError(f"the server at {self.address} sent no plan") from error
        if plan.objective != "size":
            raise ServerError(f"the server at {self.address} sent a plan that is not for size")
        outcome = replay(unit, pool, plan, options)
        if outcome.fallback and plan.stage:
            raise ServerError(f"the plan from {self.address} did not hold: {outcome.fallback}")
        fallback = outcome.fallback and (reply.fallback or outcome.fallback)
        return replace(outcome, fallback=fallback, tries=reply.tries, timeouts=reply.timeouts, stale=False)

"""How much of a run's time has gone."""

import resource
import time

from passopt.engines.pool import EnginePool


class Clock:
    """With `cpu_time` it counts the CPU time of all processes, which a busy machine does not inflate."""

    def __init__(self, seconds: float, pool: EnginePool, cpu_time: bool = False) -> None:
        self._allowed, self._pool, self._cpu_time = seconds, pool, cpu_time
        self._started = self._now()
        self.core_seconds = seconds if cpu_time else seconds * pool.jobs

    def _now(self) -> float:
        if not self._cpu_time:
            return time.monotonic()
        ended = resource.getrusage(
            resource.RUSAGE_CHILDREN
        )  # a retired worker counts twice, which errs on the long side
        return time.process_time() + ended.ru_utime + ended.ru_stime + self._pool.cpu_seconds[0]

    @property
    def seconds(self) -> float:
        return self._now() - self._started

    @property
    def share(self) -> float:
        return self.seconds / self._allowed

"""The launcher's counts, as `passopt stats` reports them."""

from dataclasses import dataclass

from passopt.launcher.counts import Totals


@dataclass(frozen=True)
class Summary:
    calls: int
    smaller: int
    baseline_bytes: int  # of the objects and images that passopt measured
    bytes: int
    bytes_saved: int
    gain: float
    cache_hits: int
    plans_replayed: int
    plans_stale: int
    plans_missing: int
    fallbacks: dict[str, int]  # by reason: passopt tried, and the compiler's output stands
    passed_through: dict[str, int]  # by reason: passopt did not try


def summarise(totals: Totals) -> Summary:
    def reasons(wanted: str) -> dict[str, int]:
        found = [(reason, times) for (kind, reason), (times, _, _) in totals.items() if kind == wanted]
        return dict(sorted(found, key=lambda pair: -pair[1]))

    def times(*kinds: str) -> int:
        return sum(sum(reasons(kind).values()) for kind in kinds)

    before, after = (sum(numbers[column] for numbers in totals.values()) for column in (1, 2))
    return Summary(
        calls=times("smaller", "faster", "kept", "passed"),
        smaller=times("smaller"),
        baseline_bytes=before,
        bytes=after,
        bytes_saved=before - after,
        gain=1 - after / before if before else 0.0,
        cache_hits=times("cache hit"),
        plans_replayed=times("replayed"),
        plans_stale=times("stale"),
        plans_missing=times("missing"),
        fallbacks=reasons("kept"),
        passed_through=reasons("passed"),
    )

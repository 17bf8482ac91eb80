"""One function to find passes for, with the conditions that a result must meet."""

from dataclasses import dataclass

from passopt.catalogue import STOCK, Passes
from passopt.engines.interface import Measurement, Slice


@dataclass(frozen=True)
class FunctionTask:
    slice: Slice
    architecture: str
    optimised: bool  # the slice has been through the compiler's own pipeline
    baseline_code: int  # 0 if the baseline inlined it away
    frame_limit: int
    symbols: frozenset[str]  # that its code may refer to
    stock_passes: Passes = STOCK  # the compiler's function passes at this level

    @property
    def name(self) -> str:
        return self.slice.name

    @property
    def instructions(self) -> int:
        return self.slice.features[0]

    @property
    def stock(self) -> Passes:
        """What the compiler would run from here. Its cost is the function's baseline."""
        return () if self.optimised else self.stock_passes

    def admits(self, measurement: Measurement) -> bool:
        fits = measurement.frame <= self.frame_limit and self.symbols.issuperset(measurement.symbols)
        return fits and not measurement.refused

"""A receipt names the object that a plan gave when it was recorded, and judged against the baseline.

A replay that arrives at those very bytes need not compile the baseline again, which is a third of its cost.
"""

import hashlib
import os
from pathlib import Path

from msgspec import Struct

from passopt.launcher.results import Result
from passopt.launcher.settings import Config, Settings

RECEIPT_VERSION = 2  # version 1 vouched for fewer checks, and leads to a full replay


class Receipt(Struct, frozen=True, kw_only=True):
    version: int = RECEIPT_VERSION
    digest: str
    baseline_bytes: int
    weak_symbols: tuple[str, ...]  # all that building a plan takes from the baseline


def receipt_path(plan: Path) -> Path:
    return plan.with_suffix(".receipt")


def digest_of(content: bytes, plan: str, config: Config) -> str:
    settings = (config.frame_growth, config.exclude.functions, *(["no secrets"] if config.no_secrets else []))
    return hashlib.sha256(repr((plan, *settings)).encode() + content).hexdigest()


def receipt_for(result: Result, settings: Settings) -> Receipt | None:
    """None where a replay needs the baseline anyway: for its diagnostics, or as the bytes differ by checkout."""
    if result.fallback or result.stdout or result.stderr or os.fsencode(settings.root) in result.content:
        return None
    digest = digest_of(result.content, result.plan, settings.config)
    return Receipt(digest=digest, baseline_bytes=result.baseline_bytes, weak_symbols=result.weak_symbols)

"""Families of programs, each with functions to train on, to play the game on, and to check its outcome on."""

import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from passopt.compiler.toolchain import Compiler
from passopt.corpus.projects import PROJECTS
from passopt.corpus.sampling import TaskSampler
from passopt.corpus.store import Corpus, Entry
from passopt.corpus.targets import TARGETS
from passopt.engines.pool import EnginePool
from passopt.errors import InputError, LimitError
from passopt.mining.probe import Probe, fresh_probes, without_giants
from passopt.portfolio.store import MAX_MEMBERS

_KINDS = {
    "numeric": ("numeric", "physics", "audio", "geometry"),
    "parsers": ("parser", "interpreter", "network"),
    "templates": ("templates", "testing", "containers"),
    "codecs": ("compression", "crypto", "image", "media"),
}
_STANDARD = {
    project.name: next((name for name, kinds in _KINDS.items() if project.family in kinds), None)
    for project in PROJECTS
}
_TRAINING_FOR_EACH_PLAYED = 4


@dataclass(frozen=True)
class Family:
    name: str
    training: list[Probe]
    game: list[Probe]  # of the development split: these fill the payoff table and choose checkpoints
    check: list[Probe]  # others of it, which decide nothing


def _family_of(entry: Entry, is_standard: bool) -> str | None:
    if not is_standard:
        return entry.project
    return "bare-metal" if entry.target in TARGETS and TARGETS[entry.target].bare_metal else _STANDARD[entry.project]


def _halves(entries: Sequence[Entry]) -> list[list[Entry]]:
    """By name, so that one function is on the same side for every target."""
    names = sorted(
        {name for entry in entries for name in entry.functions}, key=lambda name: (zlib.crc32(name.encode()), name)
    )
    return [
        [
            replace(entry, functions={n: digest for n, digest in entry.functions.items() if n in half})
            for entry in entries
        ]
        for half in (set(names[::2]), set(names[1::2]))
    ]


def draw_families(corpus: Corpus, compiler: Compiler, pool: EnginePool, functions: int, seed: int) -> list[Family]:
    """The standard corpus has families of its own. In any other, each project is one."""
    is_standard = all(entry.project in _STANDARD for entry in corpus.manifest.entries)
    found: dict[str, list[list[Entry]]] = defaultdict(lambda: [[], [], []])
    for side, entries in enumerate((corpus.entries("training"), *_halves(corpus.entries("development")))):
        for entry in entries:
            if entry.functions and (name := _family_of(entry, is_standard)):
                found[name][side].append(entry)
    whole = sorted(name for name, sides in found.items() if all(sides))
    if len(whole) > MAX_MEMBERS:
        raise LimitError(f"{len(whole)} families are past the limit of {MAX_MEMBERS}")

    def drawn(entries: Sequence[Entry], count: int) -> list[Probe]:
        sampler = TaskSampler(corpus, without_giants(entries), compiler, pool)
        return list(fresh_probes(sampler, pool, np.random.default_rng(seed), count))

    counts = (_TRAINING_FOR_EACH_PLAYED * functions, functions, functions)
    families = [Family(name, *map(drawn, found[name], counts)) for name in whole]
    if len(families := [each for each in families if each.training and each.game and each.check]) < 2:
        raise InputError(
            f"{corpus.folder} needs two families or more with functions in both the training and the development split"
        )
    return families

"""How many functions a corpus has, by split, project and target."""

from collections import Counter
from collections.abc import Sequence

from msgspec import Struct
from tabulate import tabulate

from passopt.corpus.projects import SPLITS
from passopt.corpus.store import Corpus, CorpusEntry


class Counts(Struct, frozen=True):
    files: int
    functions: dict[str, int]  # by target
    distinct_functions: int  # by project and name, so one that is compiled for several targets counts once


class CorpusSummary(Struct, frozen=True):
    compiler: str
    projects: dict[str, dict[str, Counts]]  # by split, then by name
    splits: dict[str, Counts]
    total: Counts


def _count(entries: Sequence[CorpusEntry]) -> Counts:
    return Counts(
        files=len({entry.label for entry in entries}),
        functions=dict(sorted(Counter(entry.target for entry in entries for _ in entry.functions).items())),
        distinct_functions=len({(entry.project, name) for entry in entries for name in entry.functions}),
    )


def summarise(corpus: Corpus) -> CorpusSummary:
    by_split = {split: entries for split in SPLITS if (entries := corpus.entries(split))}
    return CorpusSummary(
        compiler=corpus.manifest.compiler,
        projects={
            split: {
                project: _count([entry for entry in entries if entry.project == project])
                for project in sorted({entry.project for entry in entries})
            }
            for split, entries in by_split.items()
        },
        splits={split: _count(entries) for split, entries in by_split.items()},
        total=_count(corpus.manifest.entries),
    )


def summary_table(summary: CorpusSummary) -> str:
    targets, rows = list(summary.total.functions), []
    for split, projects in summary.projects.items():
        rows += [(split, project, counts) for project, counts in projects.items()]
        rows += [(split, "(all)", summary.splits[split])] if len(projects) > 1 else []
    return str(
        tabulate(
            [
                (
                    split,
                    project,
                    counts.files,
                    *(counts.functions.get(t, 0) for t in targets),
                    counts.distinct_functions,
                )
                for split, project, counts in (*rows, ("(all)", "", summary.total))
            ],
            headers=("split", "project", "files", *targets, "distinct functions"),
            disable_numparse=[1],
        )
    )

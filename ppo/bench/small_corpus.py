"""A corpus of small functions in small files, on which many runs are affordable."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from msgspec import structs

from passopt.compiler.toolchain import Compiler
from passopt.corpus.store import Corpus, CorpusEntry, Manifest, store_blob
from passopt.errors import InputError, PassoptError

FUNCTION_BYTES = range(48, 401)
_MOST_FILE_BYTES = 24_000
_FILES_OF_A_PROJECT = {"training": 8, "development": 12}


def small_corpus(sources: Sequence[Corpus], target: str, compiler: Compiler, folder: Path) -> Corpus:
    """Written to `folder`. Of each project it takes the small files that have the most functions."""
    try:
        (folder / "blobs").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise PassoptError(f"cannot write {folder}: {error.strerror}") from error
    entries = list[CorpusEntry]()
    for split, most in _FILES_OF_A_PROJECT.items():
        found, files = (
            [(corpus, entry) for corpus in sources for entry in corpus.entries(split, target)],
            Counter[str](),
        )
        for corpus, entry in sorted(found, key=lambda pair: -len(pair[1].functions)):
            if entry.baseline_bytes > _MOST_FILE_BYTES or files[entry.project] == most:
                continue
            unit = corpus.unit(entry, compiler)
            sizes = unit.baseline.functions
            if small := {name: key for name, key in entry.functions.items() if sizes.get(name, 0) in FUNCTION_BYTES}:
                files[entry.project] += 1
                store_blob(folder, unit.bitcode)
                store_blob(folder, unit.baseline.content)
                entries.append(structs.replace(entry, functions=small))
        if not files:
            raise InputError(f"the corpus has no small function for {target} in its {split} split")
    corpus = Corpus(folder, Manifest(compiler=sources[0].manifest.compiler, entries=tuple(entries)))
    corpus.save()
    return corpus

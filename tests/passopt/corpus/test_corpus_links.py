import pytest

from passopt.corpus.links import SourceLink
from passopt.corpus.projects import SourceFile
from passopt.corpus.sources import build_corpus
from passopt.corpus.store import Corpus
from passopt.corpus.targets import CORPUS_TARGETS
from passopt.objectives.size import SizeObjective

FILES = {
    "root.c": "int scale(int); int report(int); int root(int a) { return report(scale(a)) + 1; }",
    "scale.c": "int scale(int a) { return a * 77 + (a >> 3); } int unused(int a) { return a * a; }",
}


@pytest.fixture
def link_of(tmp_path, needs, toolchain):
    needs(f"ld.lld-{toolchain.compiler.major}")

    def link_of(target, root):
        machine = CORPUS_TARGETS[target]
        flags = (f"--target={machine.triple}", *machine.processor_flags)
        for name, text in FILES.items():
            (tmp_path / name).write_text(text)
        files = tuple(SourceFile("made", "training", tmp_path / name, name, target, flags) for name in FILES)
        return SourceLink("made", "training", f"{root}.lto", target, files, (root,))

    return link_of


@pytest.mark.parametrize("target", ["x86-64", "cortex-m0"])
def test_a_stored_link_is_searched_as_lld_left_it(link_of, target, tmp_path, toolchain, pool):
    _, failures = build_corpus(
        [link_of(target, "ro*"), link_of(target, "absent")], tmp_path / "corpus", toolchain.compiler, pool
    )
    assert list(failures) == [f"made/absent.lto ({target})"]
    corpus = Corpus.open(tmp_path / "corpus")
    (entry,) = corpus.entries("training", target)
    assert corpus.manifest.version == 2
    assert set(entry.blobs) == {blob.name for blob in (corpus.folder / "blobs").iterdir()}

    unit = corpus.unit(entry, toolchain.compiler)
    assert unit.from_linker and unit.inlinings() == {("scale", "root")}
    assert {function.name for function in pool.survey(unit.bitcode)} == {"root", "scale"}
    assert {function.name for function in pool.survey(unit.optimised_bitcode)} == {"root"}
    assert unit.null_object.functions == unit.baseline.functions and unit.baseline.frames["root"]
    objective = SizeObjective(unit, pool)
    assert set(objective.build(objective.first_plan()).functions) == {"root"}

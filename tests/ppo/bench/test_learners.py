import json

import pytest
from PIL import Image

from cli.main import main
from passopt.corpus.projects import SourceFile
from passopt.corpus.sources import build_corpus
from ppo.bench import learners


@pytest.fixture
def bench(tiny_corpus, toolchain, pool, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(learners, "_DRAWS", 2)
    splits = {"scale3.c": "training", "scale5.c": "development"}
    sources = [SourceFile(split, split, tiny_corpus / name, name, "x86-64", ()) for name, split in splits.items()]
    corpus, _ = build_corpus(sources, tmp_path / "corpus", toolchain.compiler, pool)

    def run(*words):
        always = ["--corpus", str(corpus.folder), "-o", str(tmp_path), "--jobs=1", "--seeds=1", "--steps=16", "--json"]
        assert main(["bench", "learners", *always, *words]) == 0
        return json.loads(capsys.readouterr().out)["learners"]

    return run


def test_learners_stand_beside_their_controls_and_no_run_is_done_twice(bench, tmp_path):
    runs = bench("--learners", "dqn")
    assert [run["name"] for run in runs] == ["dqn", "random", "shipped policy"]
    assert len(runs[0]["curve"]) == 8 and len({run["functions"] for run in runs}) == 1
    assert bench("--learners", "dqn") == bench("--report-only") == runs
    assert "16 environment steps" in (tmp_path / "learners.md").read_text()
    assert Image.open(tmp_path / "learners.png").width > 500

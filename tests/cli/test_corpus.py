import json


def test_a_corpus_is_built_with_the_users_flags_and_described(run_passopt, tmp_path):
    (tmp_path / "a.c").write_text("int f(int a) { return a + N; }\nint g(int a) { return a * a * N; }\n")
    built = run_passopt(
        "corpus", "a.c", "-o", "out", "--json", "--target=aarch64-none-elf", "--", "-DN=3", cwd=tmp_path
    )
    summary = json.loads(built.stdout)
    assert summary["total"] == {"files": 1, "functions": {"aarch64": 2}, "distinct_functions": 2}
    assert list(summary["splits"]) == ["training", "development"]

    table = run_passopt("corpus", "--describe", "out", cwd=tmp_path).stdout.splitlines()
    assert "aarch64" in table[0] and table[-1].split() == ["(all)", "1", "2", "2"]


def test_a_folder_that_is_no_corpus_gets_one_line(run_passopt, tmp_path):
    described = run_passopt("corpus", "--describe", tmp_path)
    assert (described.returncode, described.stdout, len(described.stderr.splitlines())) == (1, "", 1)
    assert "corpus.json" in described.stderr

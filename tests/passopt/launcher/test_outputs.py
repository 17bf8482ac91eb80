"""`passopt stats --project`."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

from passopt.launcher import journal

ODD = "b/é <b>\t\n\\n\udcff.o"


def listed(project, *words):
    document = json.loads(project.run("passopt", "stats", "--json", "--project", *words).stdout)
    return {each["file"]: (each["baseline_bytes"], each["bytes"], each["fallback"]) for each in document["files"]}


def test_each_output_has_its_latest_result_and_its_exact_reason(project):
    (project / "b").mkdir()
    project.write("conftest.c", "int x;")
    project.run("clang-22", "-Oz", "-c", "mix.c", "-o", "b/plain.o")
    for _ in ("cold", "warm"):
        project.cc("clang-22", "-Oz", "-c", "mix.c", "-o", "b/mix.o")
    project.cc("clang-22", "-Oz", "-pg", "-c", "main.c", "-o", ODD)
    project.cc("clang-22", "-Oz", "-c", "conftest.c", "-o", "b/conftest.o")
    project.cc("clang-22", "-O2", "-c", "main.c", "-o", "b.o")
    assert listed(project, "b") == {
        "mix.o": (project.size("b/plain.o"), project.size("b/mix.o"), None),
        ODD[2:]: (project.size(ODD), project.size(ODD), "-pg needs the compiler's own pipeline"),
    }
    assert project.size("b/mix.o") < project.size("b/plain.o")
    table = project.run("passopt", "stats", "--project", "--report", "page.html").stdout
    assert r"é <b>\t\n\n\udcff.o" in table and "1 of 3 smaller" in table
    page = project.read("page.html").decode()
    assert "&lt;b&gt;" in page and "<code>scramble</code>" in page and "-pg needs" in page
    project.run("clang-22", "-Oz", "-c", "mix.c", "-o", "b/mix.o")
    (project / ODD).unlink()
    project.cc("clang-22", "-O1", "-c", "main.c", "-o", "b.o")
    assert {file: row[2] for file, row in listed(project).items()} == {"b.o": "-O1 does not ask for size"}


def test_a_call_that_compiles_and_links_lists_its_sources_too(project):
    project.cc("clang-22", "-Oz", "mix.c", "main.c", "-o", "program")
    files = listed(project)
    assert list(files) == ["program (mix.c)", "program", "program (main.c)"]
    assert files["program"][1:] == (project.size("program"), "a link without LTO")


def test_a_report_does_not_replace_an_output_and_a_project_must_be_a_folder(project):
    project.cc("clang-22", "-O2", "-c", "main.c")
    for words, cause in ((("--report", "main.o"), "will not write"), (("--project", "absent"), "not a folder")):
        done = project.run("passopt", "stats", *words, check=False)
        assert done.returncode == 1 and cause in done.stderr


def test_the_log_is_bounded_and_keeps_the_latest_of_each_output(tmp_path, monkeypatch):
    monkeypatch.setenv("PASSOPT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(journal, "_COMPACT_ABOVE_BYTES", 20_000)
    monkeypatch.setattr("passopt.launcher.counts._LOCK_TRIES", 100_000)
    for build in range(1, 21):
        monkeypatch.setattr(journal, "_STARTED", build)
        with ThreadPoolExecutor(4) as threads:
            for number in range(20):
                threads.submit(journal.note, str(tmp_path / f"{number}.o"), "", None, 99, build)
    assert [entry.bytes for entry in journal.latest_entries()] == [20] * 20
    assert os.path.getsize(journal.log_path()) <= 20_000 and (tmp_path / "cache").stat().st_mode & 0o077 == 0

import shutil

import pytest

from passopt.launcher.calls import read_calls
from passopt.launcher.preprocessed import preprocess

SOURCE = '#include "mix.c"\n#include "é header.h"\nint noisy(void) { int unused; return VALUE; }\n'


@pytest.fixture
def here(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    project.write("a.c", SOURCE)
    project.write("é header.h", "#define VALUE 1\n")
    return project


def digest(*flags):
    inputs = preprocess(read_calls(["clang-22", "-Oz", *flags, "-c", "a.c"])[0])
    return inputs and inputs.digest


def test_a_hit_gives_the_bytes_diagnostics_and_dependencies_of_a_cold_build(here):
    words = ("clang-22", "-Oz", "-g", "-Wall", "-MMD", "-MP", "-c", "a.c", "-o", "out/a.o")
    (here / "out").mkdir()
    plain = here.run(*words).stderr, here.read("out/a.d")
    assert "unused" in plain[0]
    size, objects = here.size("out/a.o"), set()
    for cache in ({}, {}, {"PASSOPT_CACHE_DIR": str(here / "cold")}):
        shutil.rmtree(here / "out")
        (here / "out").mkdir()
        assert (here.cc(*words, **cache).stderr, here.read("out/a.d")) == plain
        objects.add(here.read("out/a.o"))
    assert len(objects) == 1 and here.size("out/a.o") < size
    assert here.stats()["cache_hits"] == 1
    assert "numpy" not in here.cc(*words, PYTHONPROFILEIMPORTTIME="1").stderr
    here.cc(*words, PASSOPT_BUDGET="1")
    assert here.stats()["cache_hits"] == 2


def test_the_key_sees_what_preprocessing_hides(here, monkeypatch):
    first = digest()
    assert first == digest() is not None
    here.write("é header.h", "#define  VALUE 1\n")  # a column that a diagnostic might show
    assert digest() != first
    here.write("a.c", "const char *date = __DATE__;")
    dates = set()
    for seconds in ("0", "1000000"):
        monkeypatch.setenv("SOURCE_DATE_EPOCH", seconds)
        dates.add(digest())
    assert len(dates) == 2


def test_the_folder_counts_only_with_debug_information(here, monkeypatch):
    first = digest(), digest("-g")
    monkeypatch.chdir(shutil.copytree(here.folder, here / "../other"))
    monkeypatch.delenv("PWD", raising=False)
    assert digest() == first[0] and digest("-g") != first[1]


def test_inputs_that_the_preprocessor_cannot_see_are_never_cached(here):
    here.run("clang-22", "-Oz", "-x", "c-header", "é header.h", "-o", "h.pch")
    assert digest("-include-pch", "h.pch") is None
    assert digest("-fmodules", "-fmodules-cache-path=modules") is None


def test_the_key_has_every_file_that_is_read_or_named(here):
    here.write("a.c", 'char data[] = {\n#embed "data #$.bin"\n};\n#if __has_include("maybe.h")\nint x;\n#endif\n')
    here.write("flags.cfg", "-mllvm -rewrite-map-file=named.txt")
    here.write("data #$.bin", "0")
    here.write("named.txt", "")
    digests = [digest("--config=./flags.cfg")]
    for name, text in (("data #$.bin", "1"), ("maybe.h", ""), ("named.txt", "#"), ("flags.cfg", "-DX")):
        here.write(name, text)
        digests.append(digest("--config=./flags.cfg"))
    assert all(digests) and len(set(digests)) == 5


@pytest.mark.parametrize("directive", [r'".Inc" "b\x69n"', r'".irp a,bin\n.inc\\a"'])
def test_what_the_assembler_reads_is_never_stale(project, directive):
    ending = r"\n.endr" if "irp" in directive else ""
    project.write("blob.c", rf'__asm__(".data\n" {directive} " \"blob\"{ending}\n.text");')
    for text in (b"first blob", b"other blob"):
        project.write("blob", text)
        project.cc("clang-22", "-Oz", "-c", "blob.c")
        assert text in project.read("blob.o")


def test_a_killed_try_changes_no_byte_and_its_result_is_not_stored(project):
    project.write(
        "clang-mortal",
        '#!/bin/sh\ncase "$*" in *-disable-llvm-passes*in.bc*) rm armed 2> /dev/null && kill $$ ;; esac\n'
        'exec clang-22 "$@"\n',
    )
    (project / "clang-mortal").chmod(0o755)
    project.write("armed", "")
    objects = set()
    for hits in (0, 0, 1):
        project.cc("./clang-mortal", "-Oz", "-c", "mix.c")
        objects.add(project.read("mix.o"))
        assert project.stats()["cache_hits"] == hits and not (project / "armed").exists()
    assert len(objects) == 1 and project.stats()["smaller"] == 3

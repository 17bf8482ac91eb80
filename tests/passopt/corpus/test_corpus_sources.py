import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from passopt.corpus import sources
from passopt.errors import InputError


def function(number):
    return f"int f{number}(int a) {{ return a * a + {number + 2}; }}\n"


def names(corpora, split):
    return {name for corpus in corpora for entry in corpus.entries(split) for name in entry.functions}


@pytest.fixture
def open_paths(toolchain, pool):
    return lambda *paths, target=None: sources.open_corpora(paths, toolchain.compiler, pool, target)


def test_two_functions_in_one_file_fill_both_splits_however_it_was_saved(open_paths, tmp_path):
    path = tmp_path / "my café.c"
    path.write_text(function(0) + function(1))
    clean = open_paths(path)
    path.write_text(function(0) + function(1), "utf-8-sig", newline="\r\n")
    saved = open_paths(path)
    assert len(names(clean, "training")) == len(names(clean, "development")) == 1
    assert all(names(saved, split) == names(clean, split) for split in ("training", "development"))


def test_a_folder_is_split_by_file_and_a_broken_file_is_named(open_paths, tmp_path):
    for number in range(5):
        (tmp_path / f"{number}.c").write_text(function(number) + function(number + 10))
    (tmp_path / "broken.c").write_text("int (")
    with pytest.warns(UserWarning, match=r"broken\.c is left out: .*error"):
        (corpus,) = open_paths(tmp_path)
    assert [len(corpus.entries(split)) for split in ("training", "development")] == [4, 1]
    assert all(len(entry.functions) == 2 for entry in corpus.manifest.entries)


def test_sources_are_compiled_once_until_a_header_changes(open_paths, tmp_path, capsys):
    (tmp_path / "a.h").write_text(function(0))
    (tmp_path / "a.c").write_text('#include "a.h"\n')
    with ThreadPoolExecutor() as threads:
        first, second = threads.map(open_paths, [tmp_path / "a.c"] * 2)
    assert first == second and capsys.readouterr().err.count("into a corpus") == 1
    (tmp_path / "a.h").write_text(function(1))
    assert names(open_paths(tmp_path / "a.c"), "training") == {"f1"}


def test_a_damaged_corpus_in_the_cache_is_rebuilt_with_one_warning(open_paths, tmp_path, capfd):
    (tmp_path / "a.c").write_text(function(7))
    (first,) = open_paths(tmp_path / "a.c")
    manifest = first.folder / "corpus.json"
    manifest.write_text(manifest.read_text().replace('"f7"', '"f6"'))
    assert open_paths(tmp_path / "a.c") == open_paths(tmp_path / "a.c") == [first]
    assert capfd.readouterr().err.count("was damaged") == 1


def test_a_database_gives_its_flags_and_its_build_folder_is_left_alone(open_paths, tmp_path):
    (tmp_path / "a.c").write_text("int NAME(int a) { return a + 1; }")
    records = [
        {"directory": str(tmp_path), "file": "a.c", "command": "arm-none-eabi-gcc -O0 -DNAME=g -MD -MF a.d -c a.c"},
        {"directory": str(tmp_path), "file": "start.S", "command": "cc -c start.S"},
    ]
    (tmp_path / "compile_commands.json").write_text(json.dumps(records))
    (entry,) = open_paths(tmp_path / "compile_commands.json")[0].manifest.entries
    assert (list(entry.functions), entry.target) == (["g"], "thumb2")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.c", "compile_commands.json"]


def test_a_target_compiles_sources_and_filters_built_corpora(open_paths, tmp_path):
    (tmp_path / "a.c").write_text(function(0))
    (built,) = open_paths(tmp_path / "a.c", target="riscv32-unknown-elf")
    assert built.manifest.entries[0].target == "riscv32"
    assert len(open_paths(built.folder, tmp_path / "a.c", target="riscv32-unknown-elf")) == 2
    with pytest.raises(InputError, match="no code for aarch64"):
        open_paths(built.folder, target="aarch64-none-elf")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [("a.c", "", "no function"), ("a.c", "int (", "error"), ("a.txt", "", "not C"), ("a.json", "{}", "not a comp")],
)
def test_a_useless_file_is_refused_with_its_cause(open_paths, tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=cause):
        open_paths(tmp_path / name)


@pytest.mark.parametrize("target", [None, "thumbv7em-none-eabi"])
def test_the_built_in_corpus_needs_no_system_compiler(embedded_toolchain, embedded_pool, monkeypatch, target):
    chosen = sources._built_in_sources(target)
    folders = {split: {s.path.parent for s in chosen if s.split == split} for split in ("training", "development")}
    assert len(chosen) >= 200 and folders["development"] and not folders["training"] & folders["development"]

    monkeypatch.setattr(sources, "_built_in_sources", lambda _: chosen[-3:])  # the smallest, to be quick
    (corpus,) = sources.open_corpora([], embedded_toolchain.compiler, embedded_pool, target)
    assert corpus.manifest.entries[0].project == "musl"

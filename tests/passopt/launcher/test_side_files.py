"""-fstack-usage, -gsplit-dwarf and -save-temps, whose files must describe the object that is kept."""

import re
import shutil

import pytest

from passopt.objects.object_file import read_object

FLAGS = ("-Oz", "-g", "-gsplit-dwarf", "-fstack-usage", "-save-temps=obj")
COMPILE = ("clang-22", *FLAGS, "-c", "mix.c", "-o", "o/x.o")


@pytest.fixture
def project(project, needs):
    needs("llvm-dwarfdump-22")
    (project / "o").mkdir()
    return project


def taken(project):
    """Return the files in the folder `o`, and empty it."""
    found = (path for path in (project / "o").rglob("*") if path.is_file())
    files = {str(path.relative_to(project / "o")): path.read_bytes() for path in found}
    shutil.rmtree(project / "o")
    (project / "o").mkdir()
    return files


def code(content):
    contents = read_object(content).contents
    return [contents.data(each) for each in contents.sections if each.is_code and each.size]


def check_skeleton(project, built):
    skeleton = project.run("llvm-dwarfdump-22", "--debug-info", built).stdout
    names, ids = re.findall(r'DW_AT_dwo_name\s+\("(.*)"\)', skeleton), re.findall(r"DWO_id = (\w+)", skeleton)
    assert names and all(name.startswith("o/") for name in names)
    split = project.run("llvm-dwarfdump-22", "--debug-info", *set(names)).stdout
    assert sorted(re.findall(r"DWO_id = (\w+)", split)) == sorted(ids)


def check_described(project):
    check_skeleton(project, "o/x.o")
    named = re.findall(r"^mix\.c:\d+:(\w+)\t\d+\tstatic$", project.read("o/x.su").decode(), re.MULTILINE)
    assert sorted(named) == sorted(read_object(project.read("o/x.o")).functions)
    project.run("clang-22", "-c", "o/mix.s", "-o", "again.o")
    assert code(project.read("again.o")) == code(project.read("o/x.o"))


def test_a_search_a_cache_hit_a_replay_and_infer_all_describe_the_kept_object(project):
    project.run(*COMPILE)
    plain = taken(project)
    project.cc(*COMPILE, PASSOPT_PLANS="record", PASSOPT_STRICT="1")
    check_described(project)
    ours = taken(project)
    assert ours.keys() == plain.keys() and read_object(ours["x.o"]).size < read_object(plain["x.o"]).size
    assert {name for name in ours if ours[name] == plain[name]} == {"mix.i", "mix.bc"}
    for mode in ("off", "replay"):
        project.cc(*COMPILE, PASSOPT_PLANS=mode)
        assert taken(project) == ours
    assert [project.stats()[key] for key in ("smaller", "cache_hits", "plans_replayed")] == [3, 1, 1]
    project.run("passopt", "infer", "mix.c", "-o", "o/x.o", "--cc=clang-22", "--effort=fast", "--jobs=1", "--", *FLAGS)
    check_described(project)
    assert taken(project).keys() == plain.keys()


def test_a_kept_baseline_has_the_compilers_own_files_from_the_cache_too(project):
    words = ("clang-22", "-Oz", "-g", "-gsplit-dwarf", "-fstack-usage", "-c", "a.c", "-o", "o/a.o")
    project.write("a.c", "int one(void) { return 1; }")
    project.run(*words)
    plain = taken(project)
    for _ in ("cold", "warm"):
        project.cc(*words)
        assert taken(project) == plain
    assert project.stats()["cache_hits"] == 1


@pytest.mark.parametrize("more", ["-fstack-usage", "-save-temps=obj -flto -fuse-ld=lld"])
def test_a_call_that_compiles_and_links_has_clangs_names(project, needs, more):
    needs("ld.lld-22")
    words = ("clang-22", "-Oz", "-g", "-gsplit-dwarf", *more.split(), "main.c", "mix.c", "-o", "o/program")
    project.run(*words)
    printed, plain = project.run("o/program").stdout, taken(project)
    project.cc(*words, PASSOPT_STRICT="1")
    check_skeleton(project, "o/program")
    assert project.run("o/program").stdout == printed
    assert project.size("o/program") < read_object(plain["program"]).size
    assert taken(project).keys() == plain.keys()

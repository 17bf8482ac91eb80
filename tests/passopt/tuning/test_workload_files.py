from pathlib import Path

import pytest

from passopt.errors import InputError, LimitError
from passopt.tuning.workload import MAX_FILE_BYTES, MAX_WORKLOADS, load_workload_files, load_workloads

PLAIN = '[[workload]]\nname = "sum"\nsources = ["a.c"]\nrun = "{exe} 3"\n'


@pytest.fixture
def written(tmp_path):
    folder = tmp_path / "my café [1]"
    (folder / "src").mkdir(parents=True)
    for name in ("a.c", "src/z.cpp", "src/b.cpp", "notes.txt"):
        (folder / name).touch()

    def written(text, name="workloads.toml"):
        (folder / name).write_bytes(text.encode())
        return folder / name

    return written


def test_every_key_is_read_and_paths_start_at_the_file(written, monkeypatch, tmp_path):
    path = written("""
        [[workload]]
        name = "sum"
        sources = ["a.c", "src/*.cpp", "a.c"]
        flags = "-O2 '-DGREETING=a b'"
        link_flags = ["-lz"]
        run = "{exe} 'big input.txt'"
        short_run = ["{exe}", "small input.txt"]
        check = "grep -q ok"
        outputs = "out file.bin"
        memory_mib = 512
        seconds = 20
        split = "development"
        project = "sums"
    """)
    monkeypatch.chdir(tmp_path)
    (workload,) = load_workloads(path.relative_to(tmp_path))
    assert workload.sources == tuple(path.parent / name for name in ("a.c", "src/b.cpp", "src/z.cpp"))
    assert (workload.flags, workload.link_flags) == (("-O2", "-DGREETING=a b"), ("-lz",))
    assert (workload.run, workload.short_run) == (("{exe}", "big input.txt"), ("{exe}", "small input.txt"))
    assert (workload.check, workload.outputs) == (("grep", "-q", "ok"), ("out file.bin",))
    assert (workload.memory_bytes, workload.seconds, workload.folder) == (512 << 20, 20, path.parent)
    assert (workload.split, workload.project) == ("development", "sums")


def test_a_file_as_windows_saves_it_means_the_same(written):
    typed = '\ufeff[[Workload]]\r\nName = " sum "\r\nSOURCES = "a.c"\r\nrun = " {exe}  3"\r\nSplit = "Training"\r\n'
    assert load_workloads(written(typed, "typed.toml")) == load_workloads(written(PLAIN))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", r"no \[\[workload\]\] table"),
        (PLAIN.replace("[[workload]]", "[workload]"), r"no \[\[workload\]\] table"),
        (PLAIN.replace("workload", "workloads"), "has 'workloads'"),
        (PLAIN + "flags = [", "not valid TOML"),
        (PLAIN + 'flag = "-O2"', "workload 1: .*unknown field `flag`"),
        (PLAIN + 'Name = "other"', "two spellings"),
        (PLAIN.replace('run = "{exe} 3"', ""), "missing required field `run`"),
        (PLAIN.replace("{exe}", "./sum"), "must have {exe}"),
        (PLAIN.replace(" 3", " < in.txt"), "no shell runs it"),
        (PLAIN.replace("a.c", "gone.c"), "no source file 'gone.c'"),
        (PLAIN.replace("a.c", ""), "the source ''|no source file ''"),
        (PLAIN.replace("a.c", "a\\u0000.c"), "source"),
        (PLAIN.replace("a.c", "notes.txt"), "notes.txt is not C or C"),
        (PLAIN.replace('"a.c"', ""), "has no sources"),
        (PLAIN.replace("sum", " "), "name must be one line"),
        (PLAIN + 'flags = "\'open"', "flags cannot be split"),
        (PLAIN + "seconds = nan", "seconds"),
        (PLAIN + 'split = "test"', "no split 'test'"),
        (PLAIN + PLAIN.replace("sum", "SUM"), "two workloads are named 'sum'"),
        (PLAIN + PLAIN.replace("sum", "b") + 'project = "sum"\nsplit = "validation"', "both training and validation"),
    ],
)
def test_a_mistake_gets_one_line_that_names_the_file_and_the_cause(written, text, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        load_workloads(written(text))
    assert "workloads.toml" in str(refusal.value)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("text", [PLAIN * (MAX_WORKLOADS + 1), PLAIN + "#" * MAX_FILE_BYTES], ids=["many", "large"])
def test_a_file_past_a_limit_is_refused(written, text):
    with pytest.raises(LimitError, match="limit of"):
        load_workloads(written(text))


def test_two_files_cannot_use_one_name(written):
    with pytest.raises(InputError, match="two workloads are named"):
        load_workload_files([written(PLAIN), written(PLAIN, "more.toml")])


def test_the_example_loads():
    (workload,) = load_workloads(Path(__file__).parents[3] / "examples/workloads/workloads.toml")
    assert [source.name for source in workload.sources] == ["primes.c"]

import json
import subprocess
from pathlib import Path

import pytest

from cli.main import main

TWINS = "".join(
    f"int NAME({n})(int *p, int n) {{ int s = 0; while (n--) s = s * 31 + p[n] / (n | 1); return s; }}\n"
    for n in "abcd"
)
MAIN = """int printf(const char *, ...), one_a(int *, int), two_d(int *, int), p[] = {5, 6, 7};
int main(void) { printf("%d %d", one_a(p, 3), two_d(p, 2)); }"""


@pytest.fixture
def project(tmp_path, monkeypatch, toolchain):
    """Writes the database of a small build, with any more entries, and gives the build's folder."""
    root = tmp_path / "my café"
    for name, text in {"src/twins.c": TWINS, "src/main.c": MAIN, "src/bad.c": "int (", "build/one/a.o": "own"}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    Path("passopt.toml").write_text("cache.megabytes = 0")  # or a second run would not search

    def entry(source, output, *flags, compiler=toolchain.compiler.command[0]):
        words = [compiler, "-Os", *flags, "-c", f"../src/{source}", "-o", output]
        return {"directory": str(root / "build"), "file": f"../src/{source}", "arguments": words}

    def write(more=lambda entry: ()):
        entries = [
            entry("twins.c", "one/a.o", "-DNAME(x)=one_##x", "-MD", "-MF", "a.d"),
            *more(entry),
            entry("twins.c", "two/a.o", "-DNAME(x)=two_##x"),
            entry("main.c", "main.o"),
        ]
        Path("compile_commands.json").write_text(json.dumps(entries, indent=1), "utf-8-sig", newline="\r\n")
        return root / "build"

    return write


def infer(*words):
    return main(["infer", "compile_commands.json", "--effort", "fast", *map(str, words)])


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_a_project_links_and_runs_and_its_build_is_untouched(project, toolchain, capsys):
    build = project()
    assert infer("-o", "out", "--json") == 0
    found = json.loads(capsys.readouterr().out)
    assert files_in(build) == {"one/a.o": b"own"}
    outputs = [each["output"] for each in found["files"]]
    assert outputs == ["out/one/a.o", "out/two/a.o", "out/main.o"]
    assert found["bytes"] == sum(each["bytes"] for each in found["files"]) < found["baseline_bytes"]
    subprocess.run([*toolchain.compiler.command, *outputs, "-o", "program"], check=True)
    assert subprocess.check_output(["./program"]) == b"2113 191"


def test_files_that_cannot_be_done_are_reported_and_the_rest_go_on(project, capsys):
    project(
        lambda entry: [
            entry("bad.c", "bad.o"),
            entry("absent.c", "absent.o"),
            entry("start.S", "start.o"),
            entry("main.c", "other.o", compiler="./absent-gcc"),
            entry("main.c", "covered.o", "--coverage"),
        ]
    )
    assert infer("--json") == 0
    out, err = capsys.readouterr()
    reasons = [each["reason"] for each in json.loads(out)["left_out"]]
    for reason, cause in zip(reasons, ["bad.c:1", "cannot read", "is not C", "--cc", "--coverage"], strict=True):
        assert cause in reason
    assert err.count("passopt: warning: left out") == 5
    assert files_in("passopt-out").keys() == {"one/a.o", "two/a.o", "main.o"}


def test_an_entry_that_cannot_be_read_is_left_out(project, capsys):
    project(lambda entry: [entry("main.c", "late.o", "@late.modmap"), {"file": 3}, "words"])
    assert infer("--json") == 0
    assert len(json.loads(capsys.readouterr().out)["left_out"]) == 3
    assert files_in("passopt-out").keys() == {"one/a.o", "two/a.o", "main.o"}


@pytest.mark.parametrize(
    ("source", "text", "flags", "cause"),
    [
        ("a.c", "int f(void) { return 1; }", "-fshort-enums --target=thumbv7em-none-eabi", None),
        ("a.c", "int f(void) { return 1; }", "--target=thumbv7em-none-eabi", "enum"),
        ("a.c", "int f(void) { return 1; }", "-fshort-enums --target=thumbv7em-none-eabihf", "__ARM_PCS_VFP"),
        ("a.c", "#include <stdint.h>\nint_fast8_t a[2];", "-fshort-enums --target=thumbv7em-none-eabi", "int_fast8_t"),
        ("a.cpp", "int f() { return 1; }", "-fshort-enums --target=thumbv7em-none-eabi", "C++ names"),
    ],
)
def test_clang_stands_in_for_gcc_only_with_the_same_abi(project, toolchain, needs, capsys, source, text, flags, cause):
    Path(source).write_text(text)
    command = f"{needs('arm-none-eabi-gcc')} -mcpu=cortex-m4 -mthumb -ffreestanding -Os -c {source}"
    Path("compile_commands.json").write_text(json.dumps([{"directory": ".", "file": source, "command": command}]))
    assert infer("--cc", toolchain.compiler.command[0], "--", *flags.split()) == (1 if cause else 0)
    assert (cause or "") in capsys.readouterr().err and Path("passopt-out/a.o").exists() == (not cause)


def test_the_builds_own_objects_are_replaced_only_when_asked(project, capsys):
    build = project()
    assert infer("-o", build) == 1
    assert "--in-place" in capsys.readouterr().err
    assert files_in(build) == {"one/a.o": b"own"}
    assert infer("--in-place") == 0
    assert {content[:4] for content in files_in(build).values()} == {b"\x7fELF"}


def test_a_projects_plans_replay_to_the_same_bytes_with_other_jobs(project, capsys):
    project(lambda entry: [entry("main.c", "main.o", "-g")])
    assert infer("-o", "first", "--plan-out", "plans", "--jobs", "2") == 0
    assert infer("-o", "second", "--plan", "plans", "--jobs", "1") == 0
    assert "(0 tries" in capsys.readouterr().out
    assert files_in("first") == files_in("second")
    assert {"main.o", "main.2.o"} < files_in("first").keys()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("--", "-fno-such-flag"), "-fno-such-flag"),
        (("--policy", "absent"), "no policy"),
        (("-o", "/dev/null"), "write"),
    ],
)
def test_a_project_of_which_nothing_can_be_done_exits_1_and_writes_nothing(project, capsys, words, cause):
    project()
    assert infer("--report", "report.html", *words) == 1
    err = capsys.readouterr().err
    assert err.count("\n") == 1
    assert cause in err
    assert {path.name for path in Path().iterdir()} == {"my café", "compile_commands.json", "passopt.toml"}


@pytest.mark.parametrize(("text", "cause"), [("[]", "lists no files"), ("{}", "not a compilation database")])
def test_a_database_with_no_commands_is_refused(project, capsys, text, cause):
    Path("compile_commands.json").write_text(text)
    assert infer() == 1
    assert cause in capsys.readouterr().err


def test_a_file_that_passopt_toml_excludes_keeps_the_compilers_object_and_side_files(project, capsys):
    build = project(lambda entry: [entry("main.c", "split.o", "-g", "-gsplit-dwarf", "-fstack-usage", "-save-temps")])
    (build.parent / "passopt.toml").write_text("[exclude]\nfiles = ['src']")
    assert infer("-o", "out", "--json") == 0
    assert {each["fallback"] for each in json.loads(capsys.readouterr().out)["files"]} == {"the file is excluded"}
    assert {"split.o", "split.su", "split.dwo"} <= files_in("out").keys() and list(files_in(build)) == ["one/a.o"]

import fcntl
import json
import os
import pty
import shutil
import signal
import struct
import subprocess
import sys
import termios
from contextlib import suppress
from pathlib import Path

import pytest

from cli.main import main
from passopt.objects.object_file import read_object
from passopt.policy.network import SHIPPED_POLICY

EXAMPLES = Path(__file__).parents[2] / "examples"
FORMATS = Path(__file__).parents[1] / "formats"
# Passes gain here at the smallest budget.
TWINS = "".join(
    f"int {name}(int *p, int n) {{ int s = 0; while (n--) s = s * 31 + p[n] / (n | 1); return s; }}\n"
    for name in ("first", "second", "third", "fourth")
)
# Passes gain here even after all of the compiler's own.
PARTITION = """int partition(int *p, int n) {
    int pivot = p[n / 2], i = 0, j = n - 1;
    while (i <= j) {
        while (p[i] < pivot) i++;
        while (p[j] > pivot) j--;
        if (i <= j) { int kept = p[i]; p[i++] = p[j]; p[j--] = kept; }
    }
    return i;
}"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    Path("twins.c").write_text(TWINS)


@pytest.fixture
def infer(capsys, monkeypatch, tmp_path_factory):
    """The command, run in this process with an empty cache. Gives its exit code, standard output and standard error."""

    def run(*words):
        monkeypatch.setenv("PASSOPT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        try:
            code = main(["infer", "--jobs", "1", "--budget", "2", *map(str, words)])
        except SystemExit as stopped:
            code = stopped.code
        return code, *capsys.readouterr()

    return run


@pytest.fixture
def infer_json(infer):
    def run(*words):
        code, out, err = infer("--json", *words)
        assert code == 0, err
        return json.loads(out)

    return run


@pytest.fixture
def refused(infer):
    """Checks that the command gives one line and changes no file, and gives the line."""

    def files():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    def run(*words):
        before = files()
        code, out, err = infer(*words)
        assert (code, out, err.count("\n")) == (1, "", 1), err
        assert files() == before
        return err

    return run


def test_json_describes_the_object_that_was_written(infer_json, toolchain):
    found = infer_json("twins.c")
    subprocess.run([*toolchain.compiler.command, "-Oz", "-c", "twins.c", "-o", "plain.o"], check=True)
    written, plain = (read_object(Path(name).read_bytes()) for name in ("twins.o", "plain.o"))
    assert found["bytes"] == written.size < plain.size == found["baseline_bytes"]
    assert found["gain"] == pytest.approx(1 - written.size / plain.size)
    assert (found["engine"], found["fallback"], found["timeouts"]) == ("libllvm", None, 0)
    assert 0 < found["tries"] <= 2 * 4
    assert found["seconds"] > 0
    assert {each["name"]: each["bytes"] for each in found["functions"] if each["bytes"]} == written.functions


def test_the_passes_in_json_are_text_that_opt_accepts(infer_json, toolchain):
    opt = shutil.which(f"opt-{toolchain.compiler.major}") or shutil.which("opt") or pytest.skip("needs opt")
    pipelines = {each["passes"] for each in infer_json("twins.c")["functions"]} - {""}
    assert pipelines
    for pipeline in pipelines:
        subprocess.run([opt, f"-passes={pipeline}", "-disable-output"], input=b"", check=True)


def test_the_table_demangles_and_its_rows_add_up_to_the_total(infer):
    Path("src").mkdir()
    Path("src/hash.v2.cpp").write_text(f"namespace hash {{ {TWINS} }}")
    code, out, err = infer("src/hash.v2.cpp")
    *rows, _, total = out.splitlines()[2:]
    size = read_object(Path("hash.v2.o").read_bytes()).size
    assert (code, err) == (0, "")
    assert "hash::second(int*, int)" in out
    assert "\x1b" not in out
    assert sum(int([word for word in row.split() if word.isdigit()][1]) for row in rows) == size
    assert total.startswith(f"hash.v2.o: {size} bytes")


def test_the_table_the_json_and_the_report_name_a_function_that_was_put_back(infer, infer_json):
    plan = json.loads((FORMATS / "plan-3.json").read_text())
    del plan["stage"]["stock"]  # with no passes, the function then loses its tail call
    Path("plan.json").write_text(json.dumps(plan))
    words = (FORMATS / "repaired.c", "--plan", "plan.json", "--report", "a.html", "--", "--target=x86_64-linux-gnu")
    (row,) = (line for line in infer(*words)[1].splitlines() if "put back to the compiler's way" in line)
    assert row.startswith("forward ")
    assert [each["name"] for each in infer_json(*words)["functions"] if each["put_back"]] == ["forward"]
    assert "put back to the compiler&#39;s way" in Path("a.html").read_text()


def test_flags_in_a_response_file_count_as_the_others_do(infer_json):
    Path("flags.rsp").write_bytes(b"\xef\xbb\xbf-DX=1\r\n-O0\r\n")
    assert "-O0 turns every pass off" in infer_json("twins.c", "--", "@flags.rsp")["fallback"]


def test_a_level_in_the_flags_is_the_baseline(infer_json):
    assert infer_json("twins.c", "--", "-O3")["baseline_bytes"] > infer_json("twins.c")["baseline_bytes"]


@pytest.mark.parametrize("engine", ["libllvm", "llvmlite"])
def test_a_plan_replays_on_the_engine_that_made_it(infer_json, engine):
    infer_json("twins.c", "--engine", engine, "--policy", "random", "--plan-out", "plan.json")
    found = infer_json("twins.c", "--plan", "plan.json", "-o", "again.o")
    assert (found["engine"], found["tries"], found["stale"]) == (engine, 0, False)
    assert Path("again.o").read_bytes() == Path("twins.o").read_bytes()


def test_a_stale_plan_warns(infer_json, run_passopt):
    infer_json("twins.c", "--plan-out", "plan.json")
    Path("twins.c").write_text(TWINS.replace("31", "33"))
    done = run_passopt("infer", "twins.c", "--plan", "plan.json", "--json")
    assert done.stderr.startswith("passopt: warning: the plan is stale")
    assert json.loads(done.stdout)["stale"]


def test_a_pass_from_outside_the_catalogue_needs_its_flag(infer_json, refused):
    infer_json("twins.c", "--plan-out", "plan.json")
    Path("plan.json").write_text(json.dumps(json.loads(Path("plan.json").read_text()) | {"default": "lower-atomic"}))
    assert "lower-atomic" in refused("twins.c", "--plan", "plan.json")
    assert infer_json("twins.c", "--plan", "plan.json", "--unchecked-passes")["tries"] == 0


@pytest.mark.parametrize("pattern", ["hash::fourth", "*fourth*", "_ZN4hash6fourthEPii"])
def test_an_excluded_function_stays_as_the_compiler_made_it(infer_json, pattern):
    Path("hash.cpp").write_text(f"namespace hash {{ {TWINS} {PARTITION} }}")
    found = infer_json("hash.cpp", "--exclude", pattern, "--budget", "4")
    (kept,) = (each for each in found["functions"] if "fourth" in each["name"])
    assert (kept["bytes"], kept["passes"]) == (kept["baseline_bytes"], "")
    assert found["gain"] > 0


class TestBadInput:
    @pytest.fixture(params=["libllvm", "llvmlite", "clang-19"])
    def engine(self, request):
        if request.param != "clang-19":
            return f"--engine={request.param}"
        return f"--cc={shutil.which('clang-19') or pytest.skip('needs clang-19')}"

    @pytest.fixture
    def clang(self, engine, toolchain):
        """One whose IR the engine can read."""
        return [engine.removeprefix("--cc=")] if engine.startswith("--cc") else toolchain.compiler.command

    @pytest.mark.parametrize(
        ("name", "content", "cause"),
        [
            ("bad.c", b"int f( {\n", "bad.c:1:8: error"),
            ("bad.ll", b"define i32 @f() {\n ret i64 0\n}\n", "bad.ll is not valid IR"),
            ("cut.ll", b"define i32 @f() {\n ret", "cut.ll is not valid IR"),
            ("cycle.ll", b"define i8 @f() {\n %a = add i8 %a, 1\n ret i8 %a\n}", "cycle.ll is not valid IR"),
            ("noise.bc", bytes(range(1, 256)), "noise.bc is not valid IR"),
        ],
        ids=lambda value: value if "." in str(value)[-3:] else "",
    )
    def test_invalid_input_is_one_line_and_the_old_object_stays(self, refused, engine, name, content, cause):
        Path(name).write_bytes(content)
        Path("out.o").write_text("from before")
        assert cause in refused(name, "-o", "out.o", "--plan-out", "plan.json", engine)

    def test_truncated_bitcode_is_named(self, refused, engine, clang):
        subprocess.run([*clang, "-Oz", "-c", "-emit-llvm", "twins.c"], check=True)
        os.truncate("twins.bc", os.path.getsize("twins.bc") // 8 * 4)
        assert "twins.bc is not valid IR" in refused("twins.bc", engine)

    @pytest.mark.parametrize(("name", "content"), [("empty.c", ""), ("empty.ll", ""), ("data.c", "int a[4] = {1};")])
    def test_a_file_with_no_functions_keeps_the_baseline(self, infer, engine, name, content):
        Path(name).write_text(content)
        code, out, _ = infer(name, "-o", "out.o", engine)
        assert code == 0
        assert "kept the baseline: there are no functions" in out
        assert read_object(Path("out.o").read_bytes()).size == (16 if content else 0)

    def test_ir_from_o0_says_how_to_get_usable_ir(self, infer_json, engine, clang):
        subprocess.run([*clang, "-O0", "-S", "-emit-llvm", "twins.c"], check=True)
        assert "-disable-llvm-passes" in infer_json("twins.ll", engine)["fallback"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("absent.c", "cannot read absent.c"),
        (".", "is not C, C++"),
        ("twins.c --policy absent", "no policy in absent"),
        ("twins.c --plan absent.json", "cannot read absent.json"),
        ("twins.c --plan twins.c", "not valid JSON"),
        ("twins.c --cc ./absent", "cannot run the compiler"),
        ("twins.c --objective speed --policy absent", "no policy in absent"),
        ("twins.c -- -S", "-S"),
        ("twins.c -- -frecord-command-line", "-frecord-command-line"),
        ("twins.c -- -fno-such-flag", "-fno-such-flag"),
        ("twins.c -o ./twins.c", "also an input"),
        ("twins.c --report twins.c", "also an input"),
        ("twins.c --plan-out twins.o", "another output"),
        # With no compiler to run, these can only have been noticed first.
        ("twins.c --cc ./absent -o absent/twins.o", "cannot write absent/twins.o"),
        ("twins.c --cc ./absent --report .", "is a folder"),
        ("twins.c --cc ./absent --plan-out twins.c/plan.json", "cannot write"),
    ],
)
def test_what_cannot_be_done_is_one_line_that_names_the_cause(refused, words, cause):
    assert cause in refused(*words.split())


def test_the_input_is_not_overwritten_through_a_link(refused):
    Path("link.c").symlink_to("twins.c")
    assert "also an input" in refused("link.c", "-o", "twins.c")


def test_corrupt_weights_are_named(refused):
    (weights,) = Path(shutil.copytree(SHIPPED_POLICY, "policy")).glob("*.npz")
    os.truncate(weights, 1000)
    assert "corrupt" in refused("twins.c", "--policy", "policy")


@pytest.mark.parametrize(
    "words", ["--effort fast", "--budget 0", "--seed -1", "--jobs 0", "--engine gcc", "--in-place"]
)
def test_wrong_usage_exits_2(infer, words):
    assert infer("twins.c", *words.split())[0] == 2
    assert not Path("twins.o").exists()


def test_a_source_as_windows_saves_it_gives_the_same_result(infer_json):
    Path("my café.C99.c").write_bytes(b"\xef\xbb\xbf" + TWINS.replace("\n", "\r\n").encode())
    assert infer_json("my café.C99.c")["functions"] == infer_json("twins.c")["functions"]


def test_a_name_that_the_terminal_cannot_show_is_escaped(run_passopt):
    done = run_passopt("infer", "twins.c", "-o", "é\x1b[2J.o", "--budget", "1", env={"PYTHONIOENCODING": "ascii"})
    assert r"\xe9\x1b[2J.o: " in done.stdout


def test_infer_loads_no_tensorflow_grpc_or_llvm_and_starts_no_blas_threads(monkeypatch):
    monkeypatch.delenv("OPENBLAS_NUM_THREADS")
    script = """if True:
        import os, sys
        from cli.main import main
        def note(event, given):
            if event == "import" and given[0] == "numpy":
                assert os.environ["OPENBLAS_NUM_THREADS"] == "1"
        sys.addaudithook(note)
        assert main(["infer", "twins.c", "--effort", "fast", "--report", "report.html"]) == 0
        assert {"numpy", "tensorflow", "grpc", "llvmlite"} & sys.modules.keys() == {"numpy"}
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def on_a_terminal(command, **environment):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    inherited = {name: value for name, value in os.environ.items() if name != "NO_COLOR"}
    process = subprocess.Popen(command, stdout=theirs, stderr=theirs, env=inherited | environment)
    os.close(theirs)
    return process, open(ours, "rb", buffering=0)


def read_until(terminal, end=None):
    text = b""
    with suppress(OSError):  # a terminal whose other end has closed
        while not (end and end in text):
            text += terminal.read(4096)
    return text


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_gets_a_bar_and_colour_unless_no_color_is_set(passopt_command, no_color):
    process, terminal = on_a_terminal([passopt_command, "infer", "twins.c", "--effort", "fast"], NO_COLOR=no_color)
    with process, terminal:
        text = read_until(terminal)
    assert b"tries/s" in text
    assert (b"\x1b[32m" in text) == (not no_color)


def test_an_interrupt_exits_130_and_leaves_no_file(passopt_command):
    process, terminal = on_a_terminal([passopt_command, "infer", EXAMPLES / "logger.c", "--budget", "5000"])
    with process, terminal:
        read_until(terminal, b"%|")
        process.send_signal(signal.SIGINT)
        assert b"Traceback" not in read_until(terminal)
    assert process.returncode == 130
    assert os.listdir() == ["twins.c"]


def test_the_exclusions_of_passopt_toml_hold(infer_json, refused, recwarn):
    Path("passopt.toml").write_text("[exclude]\nfunctions = ['first', 'of_another_file']")
    saved = {each["name"]: each["baseline_bytes"] - each["bytes"] for each in infer_json("twins.c")["functions"]}
    assert saved["first"] == 0 and not recwarn
    Path("passopt.toml").write_text("[exclude]\nfiles = ['twins.c']")
    assert infer_json("twins.c")["fallback"] == "the file is excluded"
    Path("passopt.toml").write_text("[exclude]\nfile = ['twins.c']")
    assert "unknown key exclude.file" in refused("twins.c")

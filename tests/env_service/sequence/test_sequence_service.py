import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from google.protobuf import json_format

from env_service.client import Client
from env_service.v1.sequence_pb2 import RELOCATION_PIC, CompileOptions, OptimiseResponse
from passopt.objects.object_file import read_object

BODY = "(int *p, int n) { int s = 0; for (int i = 0; i < n; i++) s += p[i] * p[n - i] / (s | 5) + i % 7; return s; }"
# Passes gain here at the smallest budget.
TWINS = "".join(f"__attribute__((noinline)) static int twin{i}{BODY}\n" for i in range(4)) + (
    "int all(int *p, int n) { return twin0(p, n) + twin1(p, n + 1) + twin2(p, n + 2) + twin3(p, n + 3); }\n"
)
EMPTY_FUNCTION = "define void @f() {\n  ret void\n}\n"


@pytest.fixture(scope="module")
def result(client):
    return client.optimise(TWINS, "c", budget=6, include_object=True)


def clang(toolchain, *flags):
    command = [*toolchain.compiler.command, "-Oz", *flags, "-x", "c", "-", "-o", "-"]
    return subprocess.run(command, input=TWINS.encode(), capture_output=True, check=True).stdout


def test_source_gets_a_smaller_object_than_the_compilers_own(result, toolchain):
    assert result.baseline_bytes == read_object(clang(toolchain, "-c")).size
    assert result.bytes == read_object(result.object).size < result.baseline_bytes
    assert result.fallback is None and 0 < result.tries <= 6 * 5


def test_the_server_stores_nothing_of_a_clients_code(limited_client, tmp_path, monkeypatch):
    monkeypatch.setenv("PASSOPT_CACHE_DIR", str(tmp_path / "cache"))
    with limited_client() as client:
        assert client.optimise(TWINS, "c", budget=1).tries
    assert not list(tmp_path.glob("cache/**/*"))


def test_opt_accepts_each_functions_passes(result, toolchain):
    opt = Path(shutil.which(toolchain.compiler.command[0])).resolve().with_name("opt")
    if not opt.exists():
        pytest.skip("this clang has no opt beside it")
    sequences = {function.passes for function in result.functions if function.passes}
    assert sequences
    for passes in sequences:
        subprocess.run([opt, f"-passes={passes}", "-disable-output"], input=EMPTY_FUNCTION.encode(), check=True)


def test_the_plan_replays_on_the_clients_side(result, tmp_path, run_passopt):
    (tmp_path / "twins.c").write_text(TWINS)
    (tmp_path / "plan.json").write_text(result.plan)
    replayed = run_passopt("infer", "twins.c", "--plan", "plan.json", "--json", cwd=tmp_path)
    assert json.loads(replayed.stdout)["bytes"] == result.bytes


@pytest.mark.parametrize("form", ["-S", "-c"])
def test_ir_is_compiled_for_its_own_target(client, toolchain, form):
    ir = clang(toolchain, "--target=thumbv7em-none-eabi", form, "-emit-llvm", "-Xclang", "-disable-llvm-passes")
    answer = client.optimise(ir, budget=0, include_object=True)
    assert read_object(answer.object).architecture == "EM_ARM"


def test_options_reach_the_compiler(client):
    options = CompileOptions(
        target="aarch64-none-elf", cpu="cortex-a53", standard="c++20", relocation=RELOCATION_PIC, function_sections=True
    )
    source = "consteval int two() { return 2; } int f(int a) { return a * two(); }"
    answer = client.optimise(source, "c++", budget=0, options=options, include_object=True)
    assert read_object(answer.object).architecture == "EM_AARCH64" and b".text._Z1fi" in answer.object


@pytest.mark.parametrize(
    "options",
    [
        {"target": "x86_64-linux-gnu -v"},
        {"target": "x86_64-apple-darwin"},
        {"cpu": "native"},
        {"cpu": "../a"},
        {"cpu": "no-such-cpu"},
        {"standard": "c11\n"},
        {"relocation": 99},
    ],
    ids=str,
)
def test_options_outside_their_lists_are_refused(client, refusal, options):
    refusal("INVALID_ARGUMENT", client.optimise, "int a;", "c", options=CompileOptions(**options))


@pytest.mark.parametrize(
    ("code", "language", "cause"),
    [
        ("int f( {", "c", "error"),
        ("define i32 @f(", "ir", "not valid IR"),
        (b"BC\xc0\xde\x35\x14", "ir", "not valid IR"),
        (f"int f(void) {{ return {'é' * 20_000}; }}", "c", "undeclared"),
    ],
    ids=["syntax", "text", "bitcode", "long"],
)
def test_bad_code_gets_one_short_line(client, refusal, code, language, cause):
    message = refusal("INVALID_ARGUMENT", client.optimise, code, language)
    assert cause in message and len(message) < 1000 and "\n" not in message


def test_an_empty_file_keeps_its_baseline(client):
    assert "no functions" in client.optimise("", "c").fallback


def test_a_module_of_50_megabytes_gets_through(client):
    padded = EMPTY_FUNCTION + ("; " + "x" * 998 + "\n") * 50_000
    assert [function.name for function in client.optimise(padded, budget=0).functions] == ["f"]


def test_budgets_and_waiting_searches_are_bounded(limited_client, refusal):
    with limited_client(searches=0, budget=10) as client:
        assert "budget" in refusal("RESOURCE_EXHAUSTED", client.optimise, "", budget=11)
        assert "searches" in refusal("RESOURCE_EXHAUSTED", client.optimise, "", budget=10)


def test_cancelling_stops_the_search(limited_client, pool, wait_for):
    endless = "".join(f"int f{number}{BODY}" for number in range(100))
    with limited_client(searches=1, budget=100_000) as client, ThreadPoolExecutor() as threads:
        before = pool.cpu_seconds[0]
        with Client(client.address) as leaving:
            call = threads.submit(leaving.optimise, endless, "c", budget=100_000)
            wait_for(lambda: pool.cpu_seconds[0] > before + 0.5)
        assert call.exception().status == "CANCELLED"
        wait_for(lambda: not threads.submit(client.optimise, "", budget=0).exception(), seconds=30)


def test_a_deadline_ends_the_call(client, refusal):
    refusal("DEADLINE_EXCEEDED", client.optimise, TWINS, "c", effort="max", timeout=0.05)


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not on the PATH")
def test_grpcurl_needs_nothing_but_the_address(address):
    def grpcurl(*words):
        return subprocess.run(["grpcurl", "-plaintext", *words], capture_output=True, text=True, check=True).stdout

    assert {"passopt.v1.Environment", "passopt.v1.Sequence"} <= set(grpcurl(address, "list").split())
    assert json.loads(grpcurl(address, "grpc.health.v1.Health/Check")) == {"status": "SERVING"}
    request = json.dumps({"text": TWINS, "language": "LANGUAGE_C", "effort": "EFFORT_FAST"})
    answer = json_format.Parse(grpcurl("-d", request, address, "passopt.v1.Sequence/Optimise"), OptimiseResponse())
    assert 0 < answer.bytes < answer.baseline_bytes

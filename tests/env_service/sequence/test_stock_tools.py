"""What a client can do with a reply, and with the .proto files, using no code of passopt's."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from grpc_tools import protoc

from env_service.v1.sequence_pb2 import CompileOptions
from passopt.objects.object_file import read_object

PROTO = Path(__file__).parents[3] / "proto"
BODY = "(int *p, int n) { int s = 0; for (int i = 0; i < n; i++) s += p[i] * p[n - i] / (s | 5) + i % 7; return s; }"
CODE = f"int f{BODY}\nint g{BODY}\n"
OWN_CLIENT = """
import sys, grpc
from passopt.v1 import sequence_pb2, sequence_pb2_grpc
import env_service.client
request = sequence_pb2.OptimiseRequest(text="int n = 1;", language="LANGUAGE_C")
print(sequence_pb2_grpc.SequenceStub(grpc.insecure_channel(sys.argv[1])).Optimise(request).bytes)
"""


@pytest.fixture(scope="module")
def result(client, llvm_tool):
    """A replay in which one function's code generator differs from the other's."""
    llvm_tool("opt")
    options = CompileOptions(function_sections=True)
    plan = json.loads(client.optimise(CODE, "c", budget=6, options=options).plan)
    plan["skips"] = {"f": ["-disable-lsr", "-disable-machine-sink"], "g": []}
    wanted = {"include_object": True, "include_script": True, "include_bitcode": True}
    found = client.optimise(CODE, "c", plan=json.dumps(plan), options=options, **wanted)
    assert found.bytes < found.baseline_bytes
    return found


def test_the_clients_clang_makes_the_object_from_the_bitcode(result, toolchain, tmp_path):
    (tmp_path / "mine.bc").write_bytes(result.bitcode)
    assert any(flag.startswith("-opt-bisect=") for flag in result.compiler_flags)
    done = subprocess.run(
        [*toolchain.compiler.command, *result.compiler_flags, "-c", "mine.bc"], cwd=tmp_path, capture_output=True
    )
    assert (done.stderr, (tmp_path / "mine.o").read_bytes()) == (b"", result.object)


def test_the_script_takes_the_clients_file_and_names_none_of_the_servers(result, toolchain, tmp_path):
    assert f"{tempfile.gettempdir()}/" not in result.script and toolchain.compiler.command[0] not in result.script
    (tmp_path / "build.sh").write_text(result.script)
    for code, status in ((CODE + "int n;", 1), (CODE, 0)):
        (tmp_path / "my file.i").write_text(code)
        assert subprocess.run(["sh", "build.sh", "mine.o", "my file.i"], cwd=tmp_path).returncode == status
    assert (tmp_path / "mine.o").read_bytes() == result.object


def test_the_manuals_first_example_gives_the_object_that_it_reports(address, toolchain, tmp_path):
    example = (PROTO.parent / "docs/service.md").read_text().split("```python")[1].partition("```")[0]
    example = example.replace("127.0.0.1:50051", address).replace("clang-22", toolchain.compiler.command[0])
    (tmp_path / "file.c").write_text(f"int f{BODY}")
    printed = subprocess.check_output([sys.executable, "-c", example], cwd=tmp_path, text=True)
    size, baseline = map(int, re.findall(r"\d+", printed))
    assert read_object((tmp_path / "file.o").read_bytes()).size == size < baseline


def test_stubs_that_a_user_generates_work_beside_the_package(address, tmp_path):
    outputs = (f"--python_out={tmp_path}", f"--grpc_python_out={tmp_path}")
    assert protoc.main(["protoc", f"-I{PROTO}", *outputs, "passopt/v1/sequence.proto"]) == 0
    (tmp_path / "ask.py").write_text(OWN_CLIENT)
    assert subprocess.check_output([sys.executable, tmp_path / "ask.py", address]) == b"4\n"

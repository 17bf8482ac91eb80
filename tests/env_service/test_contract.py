"""The .proto files are a public contract. tests/formats/api-N.binpb are descriptors of it: never change them."""

from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from grpc_tools import protoc

ROOT = Path(__file__).parents[2]
STORED = sorted((ROOT / "tests/formats").glob("api-*.binpb"))


def type_promises(scope, messages, enums):
    for enum in enums:
        yield from (f"{scope}.{enum.name}.{value.name} = {value.number}" for value in enum.value)
    for message in messages:
        yield (name := f"{scope}.{message.name}")
        for field in message.field:
            oneof = message.oneof_decl[field.oneof_index].name if field.HasField("oneof_index") else ""
            kind = f"label {field.label}, type {field.type}{field.type_name}, oneof {oneof!r}, JSON {field.json_name}"
            yield f"{name}.{field.name} = {field.number} ({kind})"
        yield from type_promises(name, message.nested_type, message.enum_type)


def promises(descriptor):
    """All that a client may rest on: on the wire, in JSON and in generated code."""
    found = set()
    for file in FileDescriptorSet.FromString(descriptor.read_bytes()).file:
        found.update(type_promises(f"{file.name} {file.package}", file.message_type, file.enum_type))
        for service in file.service:
            for call in service.method:
                kind = (call.input_type, call.client_streaming, call.output_type, call.server_streaming)
                found.add(f"{file.name} {file.package}.{service.name}/{call.name} {kind}")
    return found


def promises_now(folder, old="", new=""):
    (folder / "passopt/v1").mkdir(parents=True)
    names = [path.relative_to(ROOT / "proto") for path in (ROOT / "proto").rglob("*.proto")]
    for name in names:
        (folder / name).write_text((ROOT / "proto" / name).read_text().replace(old, new))
    assert protoc.main(["protoc", f"-I{folder}", f"--descriptor_set_out={folder / 'set'}", *map(str, names)]) == 0
    return promises(folder / "set")


@pytest.mark.parametrize("stored", STORED, ids=lambda path: path.stem)
def test_no_change_breaks_a_client(stored, tmp_path):
    assert promises(stored) - promises_now(tmp_path) == set()


def test_every_addition_is_in_a_stored_descriptor(tmp_path):
    assert promises_now(tmp_path) - set().union(*map(promises, STORED)) == set(), "see CONTRIBUTING.md"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("uint32 action = 2", "uint32 action = 3"),
        ("uint32 action = 2", "uint32 move = 2"),
        ("uint32 action = 2", "string action = 2"),
        ("uint32 action = 2", "repeated uint32 action = 2"),
        ("uint32 action = 2;", ""),
        ("optional bool keep_best", "bool keep_best"),
        ("EFFORT_MAX = 3", "EFFORT_MAX = 4"),
        ("rpc Fork(", "rpc Copy("),
        ("returns (StepResponse)", "returns (stream StepResponse)"),
        ("package passopt.v1", "package passopt.v2"),
    ],
)
def test_the_check_notices_a_breaking_change(tmp_path, old, new):
    assert promises(STORED[0]) - promises_now(tmp_path, old, new)

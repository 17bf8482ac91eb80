"""The published schemas are those of the code, accept what passopt stores, and have every field described."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

ROOT = Path(__file__).parents[2]
STORED = {
    "plan": [*ROOT.glob("tests/formats/plan-*.json")],
    "policy": [*ROOT.glob("tests/formats/*/policy.json"), *ROOT.glob("passopt/policies/*/policy.json")],
}


def schema(name, folder=ROOT / "schemas"):
    return json.loads((folder / f"{name}.schema.json").read_text())


def test_the_schemas_are_those_of_the_code(tmp_path):
    subprocess.run([sys.executable, ROOT / "scripts/generate-schemas", tmp_path], check=True)
    for name in STORED:
        assert schema(name) == schema(name, tmp_path), "run scripts/generate-schemas"


@pytest.mark.parametrize("name", STORED)
def test_a_schema_accepts_every_stored_file_and_refuses_a_wrong_one(name):
    Draft202012Validator.check_schema(schema(name))
    validator, documents = Draft202012Validator(schema(name)), [json.loads(path.read_text()) for path in STORED[name]]
    for document in documents:
        validator.validate(document)
    for wrong in ({"version": 99}, {"objective": 7}):
        assert not validator.is_valid(documents[0] | wrong)


def test_every_field_is_described():
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/formats.md").read_text(), re.MULTILINE)
    described = {word.rpartition(".")[2] for row in rows for word in re.findall(r"`(.*?)`", row)}
    fields = {field for name in STORED for shape in schema(name)["$defs"].values() for field in shape["properties"]}
    assert fields - described == set()

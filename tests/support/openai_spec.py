"""Validates documents against OpenAI's published OpenAPI schema."""

import gzip
import json
from functools import cache

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match

from tests.support.shared import shared_path


def _allow_nulls(node):
    """The file still says `nullable`, which JSON Schema 2020-12 ignores."""
    if isinstance(node, list):
        return [_allow_nulls(item) for item in node]
    if not isinstance(node, dict):
        return node
    schema = {key: _allow_nulls(value) for key, value in node.items()}
    return {"anyOf": [schema, {"type": "null"}]} if node.get("nullable") is True else schema


@cache
def _schemas():
    with gzip.open(shared_path("specs/openai-openapi.json.gz")) as file:
        return _allow_nulls(json.load(file)["components"]["schemas"])


@cache
def _validator(name):
    root = {"$ref": f"#/components/schemas/{name}", "components": {"schemas": _schemas()}}
    return Draft202012Validator(root)


@cache
def _event_schemas():
    names = [option["$ref"].split("/")[-1] for option in _schemas()["ResponseStreamEvent"]["anyOf"]]
    return {_schemas()[name]["properties"]["type"]["enum"][0]: name for name in names}


def assert_fits(document, name):
    """Skips the test where the schema is absent."""
    if name == "ResponseStreamEvent":  # trying each of its many branches is slow
        name = _event_schemas()[document["type"]]
    error = best_match(_validator(name).iter_errors(document))
    assert error is None, f"not a {name}, at {error.json_path}: {error.message}"

"""OpenAI's own description of its API."""

import functools
import json

import jsonschema

from tests.support.data import data_file


def _with_nulls(node):
    """The file still has OpenAPI 3.0's `nullable`, which JSON Schema lacks."""
    if isinstance(node, list):
        return [_with_nulls(item) for item in node]
    if not isinstance(node, dict):
        return node
    inner = {key: _with_nulls(value) for key, value in node.items()}
    return {"anyOf": [inner, {"type": "null"}]} if node.get("nullable") is True else inner


@functools.cache
def _components():
    return _with_nulls(json.loads(data_file("openai/openapi.json").read_bytes())["components"])


def check(body, name):
    schema = {"$ref": f"#/components/schemas/{name}", "components": _components()}
    jsonschema.Draft202012Validator(schema).validate(body)
    return body

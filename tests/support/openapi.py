"""Validation against OpenAI's OpenAPI description of its API."""

import functools
import json

import jsonschema

from tests.support.data import data_file


def _expand_nullable(node):
    """Replace OpenAPI 3.0's `nullable`, which the description uses and JSON Schema lacks."""
    if isinstance(node, list):
        return [_expand_nullable(item) for item in node]
    if not isinstance(node, dict):
        return node
    inner = {key: _expand_nullable(value) for key, value in node.items()}
    return {"anyOf": [inner, {"type": "null"}]} if node.get("nullable") is True else inner


@functools.cache
def _load_components():
    return _expand_nullable(json.loads(data_file("openai/openapi.json").read_bytes())["components"])


def check(body, name):
    """Validate `body` against the schema with this name, and return `body`."""
    schema = {"$ref": f"#/components/schemas/{name}", "components": _load_components()}
    jsonschema.Draft202012Validator(schema).validate(body)
    return body

"""Either a schema is rejected, or its grammar allows no output that violates it."""

import json
from decimal import Decimal
from random import Random

import jsonschema
import pytest

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.core.grammar import (
    GRAMMAR_BACKENDS,
    ChoiceConstraint,
    EbnfConstraint,
    JsonConstraint,
    LiteralRule,
    RegexConstraint,
    SequenceRule,
)
from tests.support.data import data_file
from tests.support.grammars import CompiledGrammar, make_json_constraint

for_every_library = pytest.mark.parametrize("library", GRAMMAR_BACKENDS)
INTEGER, STRING = {"type": "integer"}, {"type": "string"}


def object_schema(**keywords):
    return {"type": "object", **keywords}


def tagged_schema(tag):
    return object_schema(properties={"kind": {"const": tag, "type": "string"}}, required=["kind"])


# Each kind of schema here has let invalid output through one library or the other.
TRICKY_SCHEMAS = [
    *(
        STRING | {"pattern": pattern}
        for pattern in (".*", "^[^a]*$", '^"$', r"^\\$", r"^\n$", "a^b", "^(a$|b)c", "^(?=a)b$")
    ),
    STRING | {"pattern": "^a+$", "maxLength": 2},
    STRING | {"minLength": 2, "maxLength": 3},
    {"minimum": 5},
    {"type": "number", "minimum": 1e-9, "maximum": 2e-9},
    {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1.5},
    {"type": "number", "multipleOf": 0.1},
    {"type": "integer", "minimum": -(2**63), "maximum": 2**63},
    {"const": 2**53 + 1},
    {"enum": [1, "a"], "type": "string"},
    {"allOf": [STRING, {"enum": ["yes", "no"]}]},
    {"oneOf": [INTEGER, {"type": "number"}]},
    {"anyOf": [INTEGER, STRING], "minimum": 5},
    object_schema(minProperties=2),
    object_schema(required=["a"]),
    object_schema(properties={"a": INTEGER}, required=["a"], additionalProperties=STRING),
    object_schema(properties={'a"': INTEGER}, required=['a"'], additionalProperties=True),
    object_schema(patternProperties={"a": INTEGER}, additionalProperties=STRING),
    object_schema(patternProperties={"^a$": INTEGER, "a": STRING}),
    object_schema(propertyNames={"maxLength": 1}),
    object_schema(propertyNames={"enum": [1, "a"]}),
    object_schema(propertyNames={"enum": ["a"]}, additionalProperties=False),
    {"type": "array", "prefixItems": [INTEGER], "items": STRING, "minItems": 3},
    {"x-guidance": {"lenient": True}, "type": "array", "items": INTEGER, "maxItems": 1},
]


def check_random_outputs(grammar, schema, count):
    """Generate random outputs from the grammar, and validate each against the schema."""
    # Exact numbers, since 10.1 is no multiple of 0.1 in floating point.
    validator = jsonschema.Draft202012Validator(json.loads(json.dumps(schema), parse_float=Decimal))
    random = Random(0)
    for text in {grammar.walk(random) for _ in range(count)} - {None}:
        if "e" not in text.lower() or not any(map(str.isdigit, text)):  # 1e999 overflows `%`
            assert validator.is_valid(json.loads(text, parse_float=Decimal)), (schema, text)


@pytest.mark.slow
@for_every_library
def test_no_invalid_case_of_the_json_schema_test_suite_is_allowed(library):
    files = sorted(data_file("json-schema-suite").glob("*.json"))
    accepted = 0
    for group in (group for file in files for group in json.loads(file.read_bytes())):
        schema = group["schema"]
        grammar = CompiledGrammar.if_accepted(library, make_json_constraint(schema))
        if grammar:
            accepted += 1
            for case in group["tests"]:
                text = json.dumps(case["data"], ensure_ascii=False)
                assert case["valid"] or not grammar.admits(text), (schema, text)
            if r"\\p{" not in json.dumps(schema):  # which Python's `re` lacks
                check_random_outputs(grammar, schema, 10)
    assert accepted >= {"llguidance": 160, "xgrammar": 135}[library]


@pytest.mark.slow
@for_every_library
def test_random_outputs_of_tricky_schemas_are_valid(library):
    grammars = [
        (CompiledGrammar.if_accepted(library, make_json_constraint(schema)), schema)
        for schema in TRICKY_SCHEMAS
    ]
    assert sum(grammar is not None for grammar, _ in grammars) >= 8
    for grammar, schema in grammars:
        if grammar:
            check_random_outputs(grammar, schema, 60)


@for_every_library
@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"$defs": {"a": tagged_schema("a")}, "oneOf": [{"$ref": "#/$defs/a"}, tagged_schema("b")]},
         {"kind": "a"}, {"kind": "c"}),
        ({"oneOf": [tagged_schema("a") | {"required": []}, tagged_schema("b")]}, {"kind": "a"}, {}),
        ({"anyOf": [{"not": {}}, INTEGER]}, 1, "a"),
        (object_schema(properties={"größe": INTEGER}), {"größe": 1}, {"größe": "big"}),
        ({"type": "array", "items": [INTEGER], "additionalItems": False}, [1], [1, 2]),
        (INTEGER | {"minimum": 1, "exclusiveMinimum": True, "format": "int64"}, 2, 1),
        ({"definitions": {"a/b": STRING}, "$ref": "#/definitions/a~1b", "title": "T"}, "x", 1),
        (object_schema(properties={"next": {"$ref": "#"}}), {"next": {"next": {}}}, {"next": 1}),
        (object_schema(propertyNames=STRING, additionalProperties=INTEGER), {"a": 1}, {"a": "b"}),
        (STRING | {"format": "date"}, "2024-02-28", "2024-13-01"),
        (STRING | {"maxLength": 2}, "雪é", "abc"),
    ],
)  # fmt: skip
def test_the_schemas_that_generators_write_are_enforced(library, schema, valid, invalid):
    grammar = CompiledGrammar(library, make_json_constraint(schema))
    for indent in (None, 2):
        assert grammar.admits(json.dumps(valid, ensure_ascii=False, indent=indent))
    assert not grammar.admits(json.dumps(invalid))


@for_every_library
def test_json_whitespace_is_limited(library):
    grammar = CompiledGrammar(
        library, make_json_constraint(object_schema(properties={"a": INTEGER}))
    )
    assert not grammar.admits('{"a":' + " " * 100 + "1}")


@for_every_library
@pytest.mark.parametrize(
    ("rule", "valid", "invalid"),
    [
        (RegexConstraint(r"^\d+/x$"), "12/x", "٣/x"),
        (RegexConstraint(""), "", "a"),
        (ChoiceConstraint(("yes", "yes please", "", 'a"\n雪')), "yes please", "yes p"),
        (ChoiceConstraint(("", 'a"\n雪')), 'a"\n雪', "a"),
        (EbnfConstraint('root ::= "(" root ")" | "x"'), "((x))", "((x)"),
        (EbnfConstraint('start: "a" start | "::=" | "b"'), "aab", "aa"),
        (
            JsonConstraint(
                json.dumps(object_schema(properties={"a/b": INTEGER})), ("properties", "a/b")
            ),
            "1",
            "{}",
        ),
    ],
)
def test_regex_choice_ebnf_and_subschema_constraints_are_enforced(library, rule, valid, invalid):
    grammar = CompiledGrammar(library, rule)
    assert grammar.admits(valid)
    assert not grammar.admits(invalid)


@for_every_library
@pytest.mark.parametrize(
    ("rule", "reason"),
    [
        (make_json_constraint({"$ref": "http://127.0.0.1:9/s.json"}), "dyn fetches nothing"),
        (make_json_constraint({"$ref": "#/$defs/gone"}), "points at nothing"),
        (make_json_constraint({"items": {"$id": "x", "$ref": "#"}}), "inner .id"),
        (
            make_json_constraint({"properties": {"a": {"uniqueItems": True}}}),
            "uniqueItems, at #/properties/a",
        ),
        (make_json_constraint({"oneOf": [INTEGER, {"minimum": 2}]}), "oneOf"),
        (make_json_constraint({"type": "text"}), "#/type is not valid"),
        (make_json_constraint([1]), "must be a schema"),
        (make_json_constraint(False), "admits no value"),
        (make_json_constraint({"$ref": "#"}), "."),
        (SequenceRule((LiteralRule("a"), JsonConstraint('{"$ref": "#"}', label="f"))), "^in f, "),
        (EbnfConstraint('start: %json {"type": "array"}'), "%json"),
        (make_json_constraint(STRING | {"pattern": "^[^]*$"}), "class"),
        (RegexConstraint("(a"), "."),
        (RegexConstraint("(?=a)b"), "look-around"),
        (EbnfConstraint("root ::= missing"), "missing"),
    ],
)
def test_a_rejected_constraint_gives_its_reason(library, rule, reason):
    with pytest.raises(InvalidRequest, match=reason):
        CompiledGrammar(library, rule)

"""A schema is refused, or else nothing that breaks it gets through its grammar."""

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
from tests.support.grammars import Compiled, of_schema

every_library = pytest.mark.parametrize("name", GRAMMAR_BACKENDS)
INTEGER, STRING = {"type": "integer"}, {"type": "string"}


def an_object(**keywords):
    return {"type": "object", **keywords}


def tagged(tag):
    return an_object(properties={"kind": {"const": tag, "type": "string"}}, required=["kind"])


# Each kind here has let a wrong answer through one library or the other.
TREACHEROUS = [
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
    an_object(minProperties=2),
    an_object(required=["a"]),
    an_object(properties={"a": INTEGER}, required=["a"], additionalProperties=STRING),
    an_object(properties={'a"': INTEGER}, required=['a"'], additionalProperties=True),
    an_object(patternProperties={"a": INTEGER}, additionalProperties=STRING),
    an_object(patternProperties={"^a$": INTEGER, "a": STRING}),
    an_object(propertyNames={"maxLength": 1}),
    an_object(propertyNames={"enum": [1, "a"]}),
    an_object(propertyNames={"enum": ["a"]}, additionalProperties=False),
    {"type": "array", "prefixItems": [INTEGER], "items": STRING, "minItems": 3},
    {"x-guidance": {"lenient": True}, "type": "array", "items": INTEGER, "maxItems": 1},
]


def check_walks(grammar, schema, walks):
    # Exact numbers, since 10.1 is no multiple of 0.1 in floating point.
    validator = jsonschema.Draft202012Validator(json.loads(json.dumps(schema), parse_float=Decimal))
    random = Random(0)
    for text in {grammar.walk(random) for _ in range(walks)} - {None}:
        if "e" not in text.lower() or not any(map(str.isdigit, text)):  # 1e999 overflows `%`
            assert validator.is_valid(json.loads(text, parse_float=Decimal)), (schema, text)


@pytest.mark.slow
@every_library
def test_the_official_suite(name):
    files = sorted(data_file("json-schema-suite").glob("*.json"))
    accepted = 0
    for group in (group for file in files for group in json.loads(file.read_bytes())):
        if grammar := Compiled.if_accepted(name, of_schema(schema := group["schema"])):
            accepted += 1
            for case in group["tests"]:
                text = json.dumps(case["data"], ensure_ascii=False)
                assert case["valid"] or not grammar.admits(text), (schema, text)
            if r"\\p{" not in json.dumps(schema):  # which Python's `re` lacks
                check_walks(grammar, schema, 10)
    assert accepted >= {"llguidance": 160, "xgrammar": 135}[name]


@pytest.mark.slow
@every_library
def test_random_answers_to_treacherous_schemas(name):
    grammars = [(Compiled.if_accepted(name, of_schema(schema)), schema) for schema in TREACHEROUS]
    assert sum(grammar is not None for grammar, _ in grammars) >= 8
    for grammar, schema in grammars:
        if grammar:
            check_walks(grammar, schema, 60)


@every_library
@pytest.mark.parametrize(
    ("schema", "fits", "breaks"),
    [
        ({"$defs": {"a": tagged("a")}, "oneOf": [{"$ref": "#/$defs/a"}, tagged("b")]},
         {"kind": "a"}, {"kind": "c"}),
        ({"oneOf": [tagged("a") | {"required": []}, tagged("b")]}, {"kind": "a"}, {}),
        ({"anyOf": [{"not": {}}, INTEGER]}, 1, "a"),
        (an_object(properties={"größe": INTEGER}), {"größe": 1}, {"größe": "big"}),
        ({"type": "array", "items": [INTEGER], "additionalItems": False}, [1], [1, 2]),
        (INTEGER | {"minimum": 1, "exclusiveMinimum": True, "format": "int64"}, 2, 1),
        ({"definitions": {"a/b": STRING}, "$ref": "#/definitions/a~1b", "title": "T"}, "x", 1),
        (an_object(properties={"next": {"$ref": "#"}}), {"next": {"next": {}}}, {"next": 1}),
        (an_object(propertyNames=STRING, additionalProperties=INTEGER), {"a": 1}, {"a": "b"}),
        (STRING | {"format": "date"}, "2024-02-28", "2024-13-01"),
        (STRING | {"maxLength": 2}, "雪é", "abc"),
    ],
)  # fmt: skip
def test_what_schema_generators_write(name, schema, fits, breaks):
    grammar = Compiled(name, of_schema(schema))
    for indent in (None, 2):
        assert grammar.admits(json.dumps(fits, ensure_ascii=False, indent=indent))
    assert not grammar.admits(json.dumps(breaks))


@every_library
def test_white_space_ends(name):
    grammar = Compiled(name, of_schema(an_object(properties={"a": INTEGER})))
    assert not grammar.admits('{"a":' + " " * 100 + "1}")


@every_library
@pytest.mark.parametrize(
    ("rule", "fits", "breaks"),
    [
        (RegexConstraint(r"^\d+/x$"), "12/x", "٣/x"),
        (RegexConstraint(""), "", "a"),
        (ChoiceConstraint(("yes", "yes please", "", 'a"\n雪')), "yes please", "yes p"),
        (ChoiceConstraint(("", 'a"\n雪')), 'a"\n雪', "a"),
        (EbnfConstraint('root ::= "(" root ")" | "x"'), "((x))", "((x)"),
        (EbnfConstraint('start: "a" start | "::=" | "b"'), "aab", "aa"),
        (
            JsonConstraint(
                json.dumps(an_object(properties={"a/b": INTEGER})), ("properties", "a/b")
            ),
            "1",
            "{}",
        ),
    ],
)
def test_the_other_shapes(name, rule, fits, breaks):
    grammar = Compiled(name, rule)
    assert grammar.admits(fits)
    assert not grammar.admits(breaks)


@every_library
@pytest.mark.parametrize(
    ("rule", "reason"),
    [
        (of_schema({"$ref": "http://127.0.0.1:9/s.json"}), "dyn fetches nothing"),
        (of_schema({"$ref": "#/$defs/gone"}), "points at nothing"),
        (of_schema({"items": {"$id": "x", "$ref": "#"}}), "inner .id"),
        (of_schema({"properties": {"a": {"uniqueItems": True}}}), "uniqueItems, at #/properties/a"),
        (of_schema({"oneOf": [INTEGER, {"minimum": 2}]}), "oneOf"),
        (of_schema({"type": "text"}), "#/type is not valid"),
        (of_schema([1]), "must be a schema"),
        (of_schema(False), "admits no value"),
        (of_schema({"$ref": "#"}), "."),
        (SequenceRule((LiteralRule("a"), JsonConstraint('{"$ref": "#"}', label="f"))), "^in f, "),
        (EbnfConstraint('start: %json {"type": "array"}'), "%json"),
        (of_schema(STRING | {"pattern": "^[^]*$"}), "class"),
        (RegexConstraint("(a"), "."),
        (RegexConstraint("(?=a)b"), "look-around"),
        (EbnfConstraint("root ::= missing"), "missing"),
    ],
)
def test_refusals_give_their_reason(name, rule, reason):
    with pytest.raises(InvalidRequest, match=reason):
        Compiled(name, rule)

"""The field table as a JSON Schema, for editors. schedules/schedule.schema.json is its committed copy.

It checks form alone, and takes the spellings that the reader takes. Each `anyOf` opens with the usual
spelling, which editors offer and name in their messages; the others hide in patterns.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from gemmgen.language import conditions, expression, names
from gemmgen.language.fields import (
    FIELDS,
    GROUP_SIZES,
    GROUPINGS,
    LOAD_WIDTHS,
    ORDER,
    WEIGHT_FORMATS,
    WIDTH_PAIR,
    Field,
    Parts,
)
from gemmgen.language.reader import MAX_VARIANTS
from gemmgen.language.schedule import FORMAT
from gemmgen.language.shorthands import SHORTHANDS
from gemmgen.language.values import (
    SIZE_SEPARATOR,
    TRUTHS,
    TYPE_NAMES,
    TYPE_PREFIXES,
    Choice,
    Count,
    Size,
    fold,
    parse_flag,
)

Schema = dict[str, Any]

_DRAFT = "http://json-schema.org/draft-07/schema#"  # the newest that editors agree on
_NULL: Schema = {"type": "null"}
_POSITIVE = r"\+?[0_]*[1-9][0-9_]*(\.0)?"
_ONE = r"\+?0*1(\.0)?"


def schema_text() -> str:
    varying = [field for field in FIELDS.values() if field.varies]
    when = Field("when", None, "A condition on m, n, k and batch, such as m <= 64.")
    schema = {
        "$schema": _DRAFT,
        "title": "gemmgen schedule",
        "$comment": "Generated from the field table by gemmgen/language/schema.py.",
        **_fields(FIELDS.values(), required="dtype"),
        "definitions": {
            **{name: _definition(field, nullable=name != "dtype") for name, field in FIELDS.items()},
            "when": {"description": when.description, **_expression(conditions.MAX_LENGTH)},
            "variant": _fields([when, *varying], required="when"),
            "type": _choice(TYPE_NAMES, TYPE_PREFIXES),
            "input_type": {"anyOf": [_reference("type"), _choice(Choice(("tf32",)))]},
            "order": _choice(ORDER),
        },
    }
    return json.dumps(schema, indent=2) + "\n"


def _fields(fields: Iterable[Field], required: str) -> Schema:
    spellings = {field.name: field.spellings for field in fields}
    return _mapping({name: _reference(name) for name in spellings}, [required], spellings)


def _definition(field: Field, nullable: bool) -> Schema:
    return {"description": field.description, "anyOf": [*_forms(field), *([_NULL] if nullable else [])]}


def _forms(field: Field) -> list[Schema]:
    match field.name, field.form:
        case "name", _:
            return [{**_text("[A-Za-z][-A-Za-z0-9_]*"), "maxLength": names.MAX_LENGTH}]
        case "dtype", Parts(keys):
            other = {"anyOf": [_reference("type"), _NULL]}
            types = {key: _reference("input_type") if key in ("a", "b") else other for key in keys}
            types["b"] = {"anyOf": [types["b"], _choice(WEIGHT_FORMATS)]}
            return [_reference("input_type"), {**_mapping(types, ["a", "b"]), "additionalProperties": other}]
        case "layout", Parts(keys):
            order = {"anyOf": [_reference("order"), _NULL]}
            word = _any_spelling([*ORDER.words, *ORDER.spellings])
            return [
                _mapping(dict.fromkeys(keys, order), []),
                _reference("order"),
                {"type": "array", "items": order, "minItems": 2, "maxItems": 3},
                _text(f"{word}( *, *{word}){{1,2}}"),
            ]
        case "epilogue", _:
            text = _expression(expression.MAX_LENGTH)
            return [
                {**text, "examples": list(SHORTHANDS)},
                {"type": "object", "additionalProperties": text, "minProperties": 1},
            ]
        case "variants", _:
            return [{"type": "array", "items": _reference("variant"), "maxItems": MAX_VARIANTS}]
        case "format", _:
            return _count(FORMAT)
        case "grouped", _:
            return list(_choice(GROUPINGS)["anyOf"])
        case "group_size", _:
            return list(_choice(GROUP_SIZES)["anyOf"])
        case "load_bytes", _:
            return [*_size(WIDTH_PAIR), *_choice(LOAD_WIDTHS)["anyOf"]]
        case _, Choice() as choice:
            return list(_choice(choice)["anyOf"])
        case _, Count(limit):
            return _count(limit)
        case _, Size() as size:
            return _size(size)
        case _, form if form is parse_flag:
            return list(_choice(Choice(("true", "false"), dict.fromkeys(TRUTHS, "")))["anyOf"])
    raise NotImplementedError(f"the form of {field.name} has no schema")


def _choice(choice: Choice, prefixes: tuple[str, ...] = ()) -> Schema:
    prefix = f"{_any_spelling(prefixes)}?" if prefixes else ""
    forms = [
        {"enum": [_unquoted(word) for word in choice.words]},
        _text(prefix + _any_spelling([*choice.words, *choice.spellings])),
    ]
    if others := [x for x in choice.spellings if x not in choice.words and _unquoted(x) != x]:
        forms.append({"enum": [_unquoted(word) for word in others]})
    return {"anyOf": forms}


def _unquoted(word: str) -> object:
    """Returns what an editor's YAML parser makes of the word."""
    return json.loads(word) if word.isdigit() or word in ("true", "false") else word


def _count(limit: int) -> list[Schema]:
    return [{"type": "integer", "minimum": 1, "maximum": limit}, _text(_ONE if limit == 1 else _POSITIVE)]


def _size(size: Size) -> list[Schema]:
    counts = {axis: {"anyOf": _count(size.limit)} for axis in size.axes}
    counts |= {axis: {"anyOf": _count(1)} for axis in size.unit_axis}
    between = f"( *{SIZE_SEPARATOR.pattern} *| +)"
    numbers = f"{_POSITIVE}({between}{_POSITIVE}){{{len(size.axes) - 1}}}"
    unit = f"({between}{_ONE})?" if size.unit_axis else ""
    text = _text(rf"([(\[] *)?{numbers}{unit}( *[)\]])?")
    items = {"items": list(counts.values()), "minItems": len(size.axes), "maxItems": len(counts)}
    return [
        {"type": "array", **items, "examples": [list(size.example)]},
        text,
        _mapping(counts, size.axes),
        {"type": "array", "items": text, "minItems": 1, "maxItems": 1},
    ]


def _mapping(
    values: Mapping[str, Schema],
    required: Iterable[str],
    spellings: Mapping[str, tuple[str, ...]] | None = None,
) -> Schema:
    patterns = {key: f"^{_any_spelling([key, *(spellings or {}).get(key, ())])}$" for key in values}
    # `required` knows one spelling. The other form says that not every key fails the pattern.
    needs = [
        {"anyOf": [{"required": [key]}, {"not": {"propertyNames": {"not": {"pattern": patterns[key]}}}}]}
        for key in required
    ]
    return {
        "type": "object",
        "properties": dict(values),
        "patternProperties": {patterns[key]: value for key, value in values.items()},
        "additionalProperties": False,
        **({"allOf": needs} if needs else {}),
    }


def _any_spelling(words: Iterable[str]) -> str:
    """Returns a pattern for all that `fold` makes one of the words. A schema's patterns take no flags."""

    def either_case(character: str) -> str:
        return character if character.isdigit() else f"[{''.join(sorted({character, character.upper()}))}]"

    folded = dict.fromkeys(map(fold, words))
    return f"({'|'.join('[-_ ]*'.join(map(either_case, word)) for word in folded)})"


def _expression(longest: int) -> Schema:
    return {"type": "string", "minLength": 1, "maxLength": longest}


def _text(pattern: str) -> Schema:
    return {"type": "string", "pattern": f"^{pattern}$"}


def _reference(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}

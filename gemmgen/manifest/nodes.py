"""Prints the JSON of manifests and indices, and reads it with a check of every value."""

import dataclasses
import json
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn, TypeVar, cast

from gemmgen.errors import ArtifactError
from gemmgen.language.schedule import Expr
from gemmgen.manifest.expressions import ARITY, DIVISIONS

_T = TypeVar("_T")

_WIDTH = 110
_MAX_DEPTH = 200
_IDENTIFIER = r"[A-Za-z_][A-Za-z0-9_]*"


def print_json(value: Any, indent: str = "") -> str:
    """Whatever fits one line gets one, and so does every expression."""
    line = json.dumps(value)
    inner = indent + "  "
    if len(indent) + len(line) > _WIDTH:
        if isinstance(value, dict):
            rows = [f"{inner}{json.dumps(key)}: {print_json(item, inner)}" for key, item in value.items()]
            return "{\n" + ",\n".join(rows) + f"\n{indent}}}"
        if isinstance(value, list | tuple) and any(isinstance(item, dict) for item in value):
            return "[\n" + ",\n".join(inner + print_json(item, inner) for item in value) + f"\n{indent}]"
    return line


@dataclasses.dataclass(frozen=True)
class JsonNode:
    """Wraps a JSON value and its path in the file. Each accessor checks the value before returning it."""

    value: Any
    file: str
    path: str

    def refuse(self, problem: str) -> NoReturn:
        raise ArtifactError(f"{self.file} is damaged: {self.path.lstrip('.') or 'the manifest'} {problem}")

    def expect(self, holds: object, wanted: str) -> Any:
        if not holds:
            found = "a list or object" if isinstance(self.value, list | dict) else json.dumps(self.value)[:60]
            self.refuse(f"must be {wanted}, not {found}")
        return self.value

    def mapping(self) -> dict[str, Any]:
        return dict(self.expect(isinstance(self.value, dict), "an object"))

    def __getitem__(self, key: str) -> "JsonNode":
        if key not in self.mapping():
            self.refuse(f"has no {key!r}")
        return JsonNode(self.value[key], self.file, f"{self.path}.{key}")

    def items(self, least: int = 0, most: int | None = None) -> list["JsonNode"]:
        count = len(self.expect(isinstance(self.value, list), "a list"))
        if count < least or (most is not None and count > most):
            bound = f"at least {least}" if count < least else f"at most {most}"
            self.refuse(f"has {count} items, and must have {bound}")
        return [JsonNode(item, self.file, f"{self.path}[{index}]") for index, item in enumerate(self.value)]

    def triple(self, read: Callable[["JsonNode"], _T]) -> tuple[_T, _T, _T]:
        x, y, z = map(read, self.items(3, 3))
        return x, y, z

    def integer(self, least: int, most: int = 2**31 - 1) -> int:
        holds = type(self.value) is int and least <= self.value <= most
        return int(self.expect(holds, f"an integer from {least} to {most}"))

    def boolean(self) -> bool:
        return bool(self.expect(isinstance(self.value, bool), "true or false"))

    def text(self, pattern: str = _IDENTIFIER, wanted: str = "a C identifier") -> str:
        return str(self.expect(isinstance(self.value, str) and re.fullmatch(pattern, self.value), wanted))

    def choice(self, options: Collection[_T]) -> _T:
        holds = type(self.value) in (str, int) and self.value in options
        return cast(_T, self.expect(holds, "one of " + (", ".join(map(str, options)) or "nothing")))

    def expression(self, variables: Collection[str], depth: int = 0) -> Expr:
        if isinstance(self.value, str):
            return str(self.expect(self.value in variables, "a variable that is defined here"))
        if not isinstance(self.value, list):
            return self.integer(-(2**63) + 1, 2**63 - 1)
        if depth > _MAX_DEPTH:
            dataclasses.replace(self, path="an expression").refuse("is nested too deeply")
        name = self.items(1)[0].choice(ARITY)
        arguments = self.items(1 + ARITY[name], 1 + ARITY[name])[1:]
        if name in DIVISIONS and isinstance(arguments[1].value, int):
            arguments[1].integer(1, 2**63 - 1)
        return (name, *[argument.expression(variables, depth + 1) for argument in arguments])

    def distinct(self, names: Sequence[str]) -> None:
        if len(set(names)) < len(names):
            self.refuse(f"repeats {max(names, key=names.count)!r}")


def read_json(text: str | bytes, file: str) -> JsonNode:
    try:
        return JsonNode(json.loads(text), file, "")
    except (ValueError, RecursionError) as error:
        raise ArtifactError(f"{file} is damaged: it is not JSON ({error})") from error

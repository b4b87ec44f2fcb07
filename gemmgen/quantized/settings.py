"""This module reads the values of a JSON object, and names the key of any that it refuses."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any, NoReturn, TypeVar

from gemmgen.errors import UsageError
from gemmgen.quantized.formats import either

_Choice = TypeVar("_Choice")


def _shown(value: object) -> str:
    text = json.dumps(value, default=repr)
    return text if len(text) <= 80 else f"{text[:76]} ..."


def _is_count(value: object) -> bool:
    return type(value) is int and value > 0


class Settings:
    """A key whose value is null counts as absent."""

    def __init__(self, values: object, path: str) -> None:
        if not isinstance(values, Mapping):
            raise UsageError(f"{path} must be a mapping, not {_shown(values)}")
        # A config that transformers has parsed holds enums where its file has strings.
        self.values: dict[str, Any] = {
            key: value.value if isinstance(value, Enum) else value
            for key, value in values.items()
            if value is not None
        }
        self.path = path

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def refuse(self, key: str, wanted: str) -> NoReturn:
        found = _shown(self.values[key]) if key in self else "missing"
        raise UsageError(f"{self.path}.{key} is {found}, but gemmgen reads only {wanted}")

    def forbid(self, key: str, feature: str) -> None:
        """Refuse a feature that changes what the layers compute."""
        if self.values.get(key):
            self.refuse(key, f"checkpoints without {feature}")

    def section(self, key: str) -> "Settings":
        return Settings(self.values.get(key, {}), f"{self.path}.{key}")

    def choice(self, key: str, choices: Sequence[_Choice], default: _Choice | None = None) -> _Choice:
        """Words match in either case, since writers differ in that."""
        value = self.values.get(key, default)
        for choice in choices:
            if type(value) is type(choice) and str(value).lower() == str(choice).lower():
                return choice
        self.refuse(key, either(map(_shown, choices)))

    def flag(self, key: str, default: bool) -> bool:
        return self.choice(key, [True, False], default)

    def number(self, key: str) -> float:
        value = self.values.get(key)
        if not isinstance(value, int | float) or not math.isfinite(value):
            self.refuse(key, "a finite number")
        return value

    def count(self, key: str) -> int:
        if not _is_count(self.values.get(key)):
            self.refuse(key, "a positive integer")
        return int(self.values[key])

    def counts(self, key: str, length: int) -> list[int]:
        value = self.values.get(key)
        if not isinstance(value, list | tuple) or len(value) != length or not all(map(_is_count, value)):
            self.refuse(key, f"a list of {length} positive integers")
        return list(value)

    def names(self, *keys: str) -> list[str]:
        """Join the lists of names under these keys."""
        names: list[str] = []
        for key in keys:
            value = self.values.get(key, [])
            if not isinstance(value, list | tuple) or not all(isinstance(name, str) for name in value):
                self.refuse(key, "a list of names")
            names += value
        return names

    def pattern(self, text: str) -> re.Pattern[str]:
        try:
            return re.compile(text)
        except re.error as error:
            raise UsageError(f"{self.path} has {text!r}, which is no regular expression: {error}") from error

"""Reading a JSON config however it was saved, and its values however they were typed."""

import json
import os
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from .. import checks, files

MAX_BYTES, MAX_DEPTH, MAX_VALUES = 1 << 20, 32, 100_000

# A string is matched first, so that nothing in one is taken for a comment. An open string or
# comment runs to the end, which keeps the scan linear.
_STRING = r'"(?:[^"\\\n]|\\.)*"?'
_COMMENT = re.compile(rf"({_STRING})|/\*[\s\S]*?(?:\*/|\Z)|(?://|#)[^\n]*")
_LAST_COMMA = re.compile(rf"({_STRING})|,(?=\s*[\]}}])")
_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?", re.ASCII)


def read(source: Any) -> "Section":
    """A config from a dict or the path of a JSON file."""
    if isinstance(source, str | os.PathLike):
        source = _parse(files.read_text(source, "the config", MAX_BYTES), repr(str(source)))
    elif not isinstance(source, Mapping):
        raise TypeError(f"a config must be a dict or a path, but got {type(source).__name__}")
    level, count = [source], 0
    for _ in range(MAX_DEPTH + 1):
        groups = [v.values() if isinstance(v, Mapping) else v for v in level if _nests(v)]
        if (count := count + sum(map(len, groups))) > MAX_VALUES:
            raise ValueError(f"the config is over the limit of {MAX_VALUES} values")
        if not groups:
            return Section(source, "")
        level = [value for group in groups for value in group]
    raise ValueError(f"the config is nested deeper than the limit of {MAX_DEPTH} levels")


def _nests(value: Any) -> bool:
    return isinstance(value, Mapping | list | tuple)


def _parse(text: str, name: str) -> Any:
    for pattern in (_COMMENT, _LAST_COMMA):
        text = pattern.sub(lambda match: match[1] or re.sub(r"[^\n]", " ", match[0]), text)
    try:
        return json.loads(text, object_pairs_hook=_without_duplicates)
    except RecursionError:
        raise ValueError(
            f"the config is nested deeper than the limit of {MAX_DEPTH} levels"
        ) from None
    except json.JSONDecodeError as error:
        near = text[error.pos : error.pos + 20].partition("\n")[0]
        raise ValueError(
            f"the config {name} is not JSON: {error.msg} at line {error.lineno}, column "
            f"{error.colno}, near {near!r}"
        ) from None


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the config has the duplicate key {key!r}")
        result[key] = value
    return result


class Section:
    """One JSON object. Errors name a key by its whole path, and null is the same as absent."""

    def __init__(self, values: Any, path: str) -> None:
        if not isinstance(values, Mapping):
            raise TypeError(f"{path or 'the config'} must be an object, but is {values!r:.60}")
        self.values = {key: value for key, value in values.items() if value is not None}
        self.path = path

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def name(self, key: str) -> str:
        return f"{self.path}.{key}" if self.path else key

    def allow(self, known: Collection[str], idle: Collection[str] = ()) -> "Section":
        """Refuse unknown keys, and warn of those that are `idle`: known, but of no effect here."""
        for key in self.values:
            if key in idle:
                self.warn(key)
            elif key not in known:
                hint = checks.nearest(str(key).strip().lower(), [*known, *idle])
                raise ValueError(f"unknown key {self.name(key)!r}{hint or f'; use {list(known)}'}")
        return self

    def warn(self, key: str, reason: str = "it would not change the result") -> None:
        warnings.warn(f"{self.name(key)} is ignored: {reason}", stacklevel=2)

    def section(self, key: str) -> "Section":
        return Section(self.values.get(key, {}), self.name(key))

    def is_auto(self, key: str) -> bool:
        value = self.values.get(key)
        return isinstance(value, str) and value.strip().lower() == "auto"

    def get(self, key: str, default: Any = None) -> Any:
        """A value in which strings that spell a number, true or false have become those."""
        if self.is_auto(key):
            raise ValueError(f'{self.name(key)} is "auto", which cannot be derived; give a value')
        return typed(self.values[key]) if key in self else default

    def keywords(self, known: Collection[str]) -> dict[str, Any]:
        return {key: self.get(key) for key in known if key in self}

    def number(self, key: str, default: float) -> float:
        return checks.number(self.name(key), self.get(key, default))

    def integer(self, key: str, default: int | None = None, minimum: int = 1) -> Any:
        value = self.get(key, default)
        return None if value is None else checks.integer(self.name(key), value, minimum=minimum)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        return checks.flag(self.name(key), bool(value) if value in (0, 1) else value)

    def text(self, key: str) -> str | None:
        """A path or a name, exactly as it was written."""
        value = self.values.get(key)
        if value is not None and not isinstance(value, str | os.PathLike):
            raise TypeError(f"{self.name(key)} must be a string, but is {value!r}")
        return None if value is None else os.fspath(value)

    def choice(self, key: str, known: Collection[str], default: str | None = None) -> str:
        """One of the `known` names, in any letter case."""
        value = self.text(key) or default
        if value is None:
            raise ValueError(f"{self.name(key)} is missing; use one of {', '.join(known)}")
        by_lower = {name.lower(): name for name in known}
        return checks.choice(self.name(key), by_lower.get(value.strip().lower(), value), known)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Put this section's path before the message of a refusal."""
        try:
            yield
        except (ValueError, TypeError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"{self.path}: {error}") from None


def typed(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [typed(item) for item in value]
    if isinstance(value, Mapping):
        return {key: typed(item) for key, item in value.items()}
    if isinstance(value, str):
        word = value.strip().lower()
        if word in ("true", "false"):
            return word == "true"
        if len(word) < 100 and _NUMBER.fullmatch(word):
            value = float(word)
    return int(value) if isinstance(value, float) and value.is_integer() else value

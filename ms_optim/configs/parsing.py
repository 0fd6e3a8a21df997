"""The text of a config, read by hjson as DeepSpeed reads it."""

import re
from typing import Any

import hjson

MAX_DEPTH = 32
_MAX_UNQUOTED = 4096
_NOT_FINITE = re.compile(r"(-?Infinity|NaN)(?=\s*([,\]}#/]|$))", re.MULTILINE)


def parse(text: str, name: str) -> Any:
    try:
        values = _Decoder().decode(text)
    except RecursionError:
        raise ValueError(
            f"the config is nested deeper than the limit of {MAX_DEPTH} levels"
        ) from None
    except hjson.HjsonDecodeError as error:
        near = text[error.pos : error.pos + 20].partition("\n")[0]
        raise ValueError(
            f"the config {name} is not JSON: {error.msg} at line {error.lineno}, column "
            f"{error.colno}, near {near!r}"
        ) from None
    except IndexError:  # how hjson meets the end of the text in a comment or a ''' string
        raise ValueError(f"the config {name} ends inside a comment or a string") from None
    if values == {} and not re.search(r"\{\s*\}|^\s*\{", text, re.MULTILINE):
        raise ValueError(f"the config {name} is empty, but for comments")
    return values


class _Decoder(hjson.HjsonDecoder):
    def __init__(self) -> None:
        super().__init__(object_pairs_hook=_without_duplicates)
        self.parse_tfnns = _unquoted
        self.scan_once, self.scan_object_once = hjson.decoder.make_scanner(self)


def _unquoted(decoder: Any, text: str, start: int) -> tuple[Any, int]:
    """A value without quotes. hjson takes any that it does not know as a string, to the line's end.

    That would swallow the keys after Python's Infinity, or after a slip such as a missing comma.
    """
    if match := _NOT_FINITE.match(text, start):
        return float(match[1]), match.end()
    try:
        # A bounded slice, because hjson's time on one line is quadratic.
        value, length = hjson.decoder.scantfnns(decoder, text[start : start + _MAX_UNQUOTED], 0)
    except (hjson.HjsonDecodeError, OverflowError):
        raise hjson.HjsonDecodeError("Expecting a value", text, start) from None
    if length >= _MAX_UNQUOTED or (isinstance(value, str) and re.search(r'"|,$', value)):
        raise hjson.HjsonDecodeError("Expecting one value, or a string in quotes", text, start)
    return value, start + length


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the config has the duplicate key {key!r}")
        result[key] = value
    return result

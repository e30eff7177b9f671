"""The JSON reader, for an object of numbers and nested arrays, or an array of records."""

import json
import re
from typing import Any

from bugs2pymc import limits
from bugs2pymc.data.entries import EntrySet
from bugs2pymc.data.objects import ColumnFrame, make_object_entries
from bugs2pymc.errors import Source, Span, make_error

KEY_REGEX = re.compile(r'"([^"\n]*+)"\s*+:')
# Keys past this offset get no source span. Heuristic: error locations against scan time in large files.
MAX_KEY_SCAN_CHARACTERS = 10_000_000


def read_json(source: Source) -> EntrySet:
    key_spans = {
        key[1]: Span(source, *key.span(1)) for key in KEY_REGEX.finditer(source.text, 0, MAX_KEY_SCAN_CHARACTERS)
    }

    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values_by_name = dict(pairs)
        for name, value in pairs:
            if value is not values_by_name[name] and value != values_by_name[name]:
                raise make_error("given-twice", f"{name} is given twice, with different values", key_spans.get(name))
        return {name: _convert_records_to_frame(value) for name, value in values_by_name.items()}

    try:
        values_by_name = _convert_records_to_frame(
            json.loads(source.text, object_pairs_hook=build_object, parse_int=float)
        )
        if isinstance(values_by_name, dict):
            return EntrySet(make_object_entries(values_by_name, key_spans.get))
    except json.JSONDecodeError as exception:
        span = Span(source, exception.pos, exception.pos + 1)
        help_text = "in JSON, write null for a missing value" if source.text.startswith("NA", exception.pos) else ""
        raise make_error("bad-data", f"this is not valid JSON: {exception.msg}", span, help=help_text) from None
    except RecursionError:
        raise make_error(
            "too-deep", f"{source.name} has brackets nested more than {limits.MAX_NESTING_DEPTH} deep"
        ) from None
    raise make_error("bad-data", "these values have no name", Span(source, 0, 1), help='write {"name": values}')


def _convert_records_to_frame(value: Any) -> Any:
    """Return a list of records as a `ColumnFrame`, with None for absent fields. Return any other `value` unchanged."""
    if not isinstance(value, list) or set(map(type, value)) != {dict}:
        return value
    names = dict.fromkeys(name for record in value for name in record)
    return ColumnFrame({name: [record.get(name) for record in value] for name in names})

"""Finding values in rows whose nesting, spelling and encoding vary from one exporter to the next."""

import math
import re
from functools import lru_cache
from typing import Any

import msgspec

from druthers.errors import RowError
from druthers.records import Row, as_json

# Readers assume their format's shapes. A row of another shape raises one of these, and is reported.
SHAPE_ERRORS = (RowError, AttributeError, LookupError, TypeError, ValueError, RecursionError)
GROUPED = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def to_row_error(error: Exception) -> RowError:
    if isinstance(error, RowError):
        return error
    detail = f"no {error}" if isinstance(error, KeyError) else error
    return RowError(
        f"a field is not of the shape that this format has ({detail!s:.80})", "Repair or delete the row"
    )


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """`Task Type`, `taskType` and `task-type` are all `task_type`."""
    return re.sub(r"[\s-]+|(?<=[a-z])(?=[A-Z])", "_", name.strip()).lower()


def structured(value: Any) -> Any:
    """What a string holds as JSON, however often it was encoded. Any other value is returned as it is."""
    while isinstance(value, str) and value.lstrip().startswith(("{", "[", '"')):
        try:
            value = msgspec.json.decode(value)
        except ValueError:
            break
    return value


def at(value: Any, path: str) -> Any:
    """The value at a dotted path such as `choices.0.text`, or None. A name may itself hold dots."""
    value = structured(value)
    if isinstance(value, dict) and path in value:
        return value[path]
    step, _, rest = path.partition(".")
    if isinstance(value, dict):
        if step not in value:
            value, step = {plain_name(name): inner for name, inner in value.items()}, plain_name(step)
        value = value.get(step)
    elif isinstance(value, list) and re.fullmatch(r"-?\d+", step) and -len(value) <= int(step) < len(value):
        value = value[int(step)]
    else:
        return None
    return at(value, rest) if rest else value


def nested(flat: Row, prefix: str) -> Any:
    """The tree that span attributes spell as `prefix.0.name`. Numbered levels become lists."""
    if prefix in flat:
        return _grown(structured(flat[prefix]))
    start = prefix + "."
    return _grown({key[len(start) :]: value for key, value in flat.items() if key.startswith(start)}) or None


def _grown(value: Any) -> Any:
    if isinstance(value, list):
        return [_grown(item) for item in value]
    if not isinstance(value, dict):
        return value
    tree: Row = {}
    for key, inner in value.items():
        step, _, rest = key.partition(".")
        if not rest:
            tree[step] = inner
        elif isinstance(branch := tree.setdefault(step, {}), dict):
            branch[rest] = inner
    if tree and all(step.isdigit() for step in tree):
        return [_grown(tree[step]) for step in sorted(tree, key=int)]
    return {step: inner if isinstance(inner, str) else _grown(inner) for step, inner in tree.items()}


def as_text(value: Any) -> str:
    """Null is empty, never the text "None". Numbers and structured output are their JSON."""
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):  # Parquet from writers that do not mark text columns
        return value.decode()
    return "" if value is None else as_json(value)


def as_ids(*values: Any) -> tuple[str, ...]:
    """As text, so that 7 in a log meets 7.0 in a spreadsheet."""
    texts = (str(value).strip().removesuffix(".0") for value in values if value is not None)
    return tuple(dict.fromkeys(text for text in texts if text))


def is_set(flag: Any) -> bool:
    """Truth, also where a table spells its absence."""
    return bool(flag) and str(flag).strip().lower() not in (
        "",
        "0",
        "false",
        "no",
        "none",
        "null",
        "nan",
        "n/a",
    )


def number(value: object) -> float | None:
    """A finite number, also when written as a string. Anything else is missing, as is the ambiguous 1,250."""
    if not isinstance(value, int | float | str):
        return None
    if isinstance(value, str) and "," in value and not GROUPED.fullmatch(value.strip()):
        value = value.replace(",", ".")
    try:
        parsed = float(value)
    except ValueError, OverflowError:
        return None
    return parsed if math.isfinite(parsed) else None


def list_fields(row: Row) -> str:
    """With one level of nesting, as `--field` and `--score` take them."""
    names = []
    for name, value in row.items():
        names += (
            _first([f"{name}.{inner}" for inner in value], 8) if isinstance(value, dict) and value else [name]
        )
    return ", ".join(f"{name:.60}" for name in _first(names, 60)) or "nothing"


def _first(names: list[str], most: int) -> list[str]:
    return names if len(names) <= most else [*names[:most], "..."]

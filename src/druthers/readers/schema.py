"""The one field resolver: where a row keeps each field, under a default name or where `--field` says.

Names match in any letter case and with any word separator. A field may be at the top level or in `metadata`.
"""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from operator import methodcaller
from typing import Any, NamedTuple

from druthers.errors import InputError, RowError
from druthers.readers.options import FIELD_NAMES, ReadOptions
from druthers.readers.values import as_text, at, list_fields, plain_name, structured
from druthers.records import Row

# Inside `metadata`, these names are the application's own bookkeeping.
TOP_LEVEL_ONLY = {
    *(name for field in ("messages", "system", "history", "tools") for name in FIELD_NAMES[field]),
    *(name for field in ("context", "media", "correction", "score", "id") for name in FIELD_NAMES[field]),
    *FIELD_NAMES["judge"][1:],
    *FIELD_NAMES["finish_reason"][1:],
    *("truncated", "error", "judge_error"),
}
# A column that is mapped to one of these keeps its default meaning too.
IDENTIFIER_FIELDS = ("group", "prompt_id", "policy")
SCORE_FIELDS = ("score", "judge_score", "oracle_label")
SUGGESTED_NAMES = {
    "prompt": ("question", "user_input", "input", "instruction", "query", "task", "user"),
    "response": ("answer", "actual_output", "output", "completion", "reply", "generation", "assistant"),
}

type Getter = Callable[[Row], Any]


class FieldSource(NamedTuple):
    """One location of a field in a row."""

    name: str
    key: str  # at the top level
    get_value: Getter
    is_present: Callable[[Row], bool]  # even as null
    is_column: bool = False  # whether the field is the whole value under `key`


class Schema:
    """For rows whose keys are among `keys`, and whose `metadata` keys are among `metadata_keys`."""

    def __init__(self, keys: Sequence[str], options: ReadOptions, metadata_keys: Sequence[str] = ()) -> None:
        self.keys, self._metadata_keys, self._options = keys, metadata_keys, options
        self.keys_by_name = {plain_name(key): key for key in reversed(keys)}
        self._mapped_names = {
            plain_name(name)
            for field, path in options.mapping.items()
            if field not in IDENTIFIER_FIELDS
            for name in path.split("+")
        }
        self.find_sources = cache(self._find_sources)

    def has_field(self, field: str) -> bool:
        return bool(self.find_sources(field))

    def make_getter(self, field: str) -> Getter | None:
        """A function for the field's first value that is not null. None if these rows lack the field."""
        getters = [source.get_value for source in self.find_sources(field)]
        if not getters:
            return None
        if self._is_concatenation(field):
            return lambda row: "\n\n".join(filter(None, (as_text(get(row)) for get in getters)))
        if len(getters) == 1:
            return getters[0]
        return lambda row: next((value for get in getters if (value := get(row)) is not None), None)

    def make_list_getter(self, field: str) -> Getter | None:
        """A function for the values under all of the field's names."""
        getters = [source.get_value for source in self.find_sources(field)]
        return (lambda row: [get(row) for get in getters]) if getters else None

    def get_column(self, rows: Sequence[Row], field: str) -> list[Any] | None:
        sources = self.find_sources(field)
        if len(sources) == 1 and sources[0].is_column:  # twice as fast as its getter
            key = sources[0].key
            return [row.get(key) for row in rows]
        getter = self.make_getter(field)
        return list(map(getter, rows)) if getter else None

    def get_presence(self, rows: Sequence[Row], field: str) -> list[bool]:
        """Which rows have the field at all, even as null."""
        columns = [list(map(source.is_present, rows)) for source in self.find_sources(field)]
        if len(columns) == 1:
            return columns[0]
        return list(map(any, zip(*columns, strict=True))) if columns else [False] * len(rows)

    def get_flattened_columns(self, rows: Sequence[Row], field: str) -> dict[str, list[Any]]:
        """The entries of an object that a table has flattened into columns named `field.entry`."""
        prefix = self._options.mapping.get(field, field) + "."
        keys = [key for key in self.keys if key.startswith(prefix)]
        return {key.removeprefix(prefix): [row.get(key) for row in rows] for key in keys}

    def find_mapped_fields(self, rows: Sequence[Row]) -> set[str]:
        """The fields of --field that these rows have. A null column counts, but a null path does not."""
        return {
            field
            for field in self._options.mapping
            for source in self.find_sources(field)
            if source.is_column or any(source.get_value(row) is not None for row in rows)
        }

    def describe_missing(self, row: Row, field: str) -> RowError:
        """The error for a row without a prompt or a response."""
        mapping, names = self._options.mapping, self.keys_by_name
        if field == "response" and "chosen" in names and "rejected" in names:
            hint = "Give this file to `druthers inspect` or `druthers train`"
            return RowError("the rows are preference pairs already, not scored runs", hint)
        if field == "prompt" and self.has_field(field):
            reason = "no_prompt" if self._options.reads_scores else "unreadable_row"
            return RowError("the prompt is empty", "Give every row its prompt", reason)
        missing = [name for name in self._options.required if name == field or not self.has_field(name)]
        suggestions = {
            name: next((key for key in SUGGESTED_NAMES[name] if key in names), "NAME") for name in missing
        }
        has_suggestions = "NAME" not in suggestions.values()
        conversation_key = next((key for key, value in row.items() if _holds_messages(value)), None)
        if conversation_key and not has_suggestions and not self.has_field("prompt"):
            suggestions = {"messages": conversation_key}
        hint = "Say where it is, such as " + " ".join(f"--field {a}={b}" for a, b in suggestions.items())
        if self.has_field("id") and not has_suggestions and self._options.reads_scores:
            hint += "; in a file of scores alone, name the score with --score"
        absent = " or ".join(f"`{mapping.get(name, name)}`" for name in missing)
        return RowError(f"no field {absent} (the row has: {list_fields(row)})", hint)

    def _is_concatenation(self, field: str) -> bool:
        path = self._options.mapping.get(field, "")
        return "+" in path and plain_name(path) not in self.keys_by_name

    def _find_sources(self, field: str) -> list[FieldSource]:
        """In order of precedence. `field` is a canonical field or any other name or dotted path."""
        mapping = self._options.mapping
        if self._is_concatenation(field):
            parts = [self._find_name(path)[:1] for path in mapping[field].split("+")]
            return [source for part in parts for source in part] if all(parts) else []
        if field in mapping:
            return self._find_name(mapping[field]) if mapping[field] else []
        if field not in FIELD_NAMES:
            return self._find_name(field)
        if field == "messages" and "prompt" in mapping:
            return []
        # A column that the user gave another meaning, such as `status` for the score, loses its default one.
        score_names = () if field in SCORE_FIELDS else map(plain_name, self._options.weights)
        reassigned = self._mapped_names.union(score_names)
        names = [name for name in FIELD_NAMES[field] if name not in reassigned]
        return [source for name in names for source in self._find_name(name, name not in TOP_LEVEL_ONLY)]

    def _find_name(self, name: str, in_metadata: bool = True) -> list[FieldSource]:
        normalized = plain_name(name)
        accepted = (normalized, f"metadata.{normalized}") if in_metadata else (normalized,)
        keys = sorted((key for key in self.keys if plain_name(key) in accepted), key=lambda key: key != name)
        sources = [
            FieldSource(
                name, key, methodcaller("get", key), methodcaller("__contains__", key), is_column=True
            )
            for key in keys
        ]
        for inner_key in self._metadata_keys if in_metadata else ():
            if plain_name(inner_key) == normalized:
                sources.append(_make_metadata_source(self.keys_by_name["metadata"], inner_key))
        root_key = self.keys_by_name.get(plain_name(name.partition(".")[0]))
        if not sources and "." in name and root_key is not None:
            sources.append(
                FieldSource(name, root_key, partial(at, path=name), methodcaller("__contains__", root_key))
            )
        return sources


def infer_schema(rows: Sequence[Row], options: ReadOptions) -> Schema:
    """One schema for all of `rows`, whose keys may differ."""
    keys = tuple(sorted(set[str]().union(*rows)))
    return Schema(keys, options, list_metadata_keys(rows, keys))


def list_metadata_keys(rows: Sequence[Row], keys: tuple[str, ...]) -> tuple[str, ...]:
    metadata_key = find_metadata_key(keys)
    metadata = [get_object(row, metadata_key) for row in rows] if metadata_key else []
    return tuple(sorted(set[str]().union(*metadata)))


@lru_cache(maxsize=1024)
def find_metadata_key(keys: tuple[str, ...]) -> str | None:
    return next((key for key in keys if plain_name(key) == "metadata"), None)


def get_object(row: Row, key: str) -> Row:
    """The object under `key`, which a table may hold as JSON. Any other value counts as empty."""
    value = row.get(key)
    if type(value) is not dict:
        value = structured(value)
    return value if type(value) is dict else {}


def require_mapped_fields(options: ReadOptions, found_fields: set[str], first_row_keys: str) -> None:
    for field, path in options.mapping.items():
        if path and field not in found_fields:
            cause = f"no row has `{path}` (the first has: {first_row_keys})"
            raise InputError(f"--field {field}", cause, "Check the name")


def _make_metadata_source(metadata_key: str, key: str) -> FieldSource:
    return FieldSource(
        key,
        metadata_key,
        lambda row: get_object(row, metadata_key).get(key),
        lambda row: key in get_object(row, metadata_key),
    )


def _holds_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict) and "role" in value[0]

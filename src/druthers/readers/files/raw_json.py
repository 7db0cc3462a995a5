"""Passing long answers from a log to the datasets as the JSON that they already are.

Decoding an answer and encoding it again would be half the work of reading a row.
"""

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import msgspec
from msgspec import Raw

from druthers.records import Row

# Text that is plainly not blank and not JSON in a string, so that no reader needs to look inside it.
_PLAIN_TEXT = re.compile(rb'"[!#-Z^-z]')
_decode = msgspec.json.Decoder().decode


def row_decoder(names: Sequence[str], answers: Collection[str]) -> Callable[[bytes], Row] | None:
    """For lines with exactly these fields. Any other line raises ValueError."""
    if re.search(r'["\\\0-\x1f]', "".join(names)):  # msgspec takes no such name for a field
        return None
    fields = [(f"field{n}", Raw if name in answers else Any) for n, name in enumerate(names)]
    rename = {field: name for (field, _), name in zip(fields, names, strict=True)}
    shape = msgspec.defstruct("Shape", fields, rename=rename, forbid_unknown_fields=True, gc=False)
    decode, values, is_plain = msgspec.json.Decoder(shape).decode, msgspec.structs.astuple, _PLAIN_TEXT.match

    def decode_row(line: bytes) -> Row:
        row = dict(zip(names, values(decode(line))))  # noqa: B905  as long by construction, and this is hot
        for name in answers:
            if not is_plain(row[name]):
                row[name] = _decode(row[name])
        if not line.isascii():
            line.decode()  # msgspec checks only the UTF-8 that it decodes
        return row

    return decode_row

"""Labels and sheets of format version 1, whose derived prompt ids hashed only a part of the input.

Such an id covered `prompt`, `system` and `tools`, and omitted earlier turns and retrieved context.
"""

from druthers.readers.messages import make_prompt, turns
from druthers.readers.schema import Schema
from druthers.records import Sample, digest


def may_have_v1_prompt_id(schema: Schema) -> bool:
    return schema.has_field("prompt") and any(map(schema.has_field, ("system", "history", "context")))


def get_v1_prompt_id(sample: Sample) -> str:
    row = sample.fields
    return digest(make_prompt(turns(row.get("prompt"), "user"), row.get("system"), row.get("tools")))

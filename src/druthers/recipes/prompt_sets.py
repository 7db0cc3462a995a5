"""The distinct prompts of a log or a file of prompts, as `sample` and `run` take them."""

from collections.abc import Iterable

from msgspec.structs import replace

from druthers.errors import InputError
from druthers.readers.messages import make_prompt
from druthers.readers.options import ReadOptions, parse_text_options
from druthers.readers.sample_rows import remove_response_fields
from druthers.readers.samples import read_samples
from druthers.readers.score_values import Named
from druthers.readers.source import Rows
from druthers.readers.values import structured
from druthers.records import Prompt, Row, Sample, get_response_messages, to_field, without_tools

LOGGED_ACTION = "logged_action"


def parse_prompt_options(field: Named = None, score_scope: str = "turn") -> ReadOptions:
    return parse_text_options(field, score_scope, required=("prompt",))._replace(
        reads_open_conversations=True
    )


def read_distinct_prompts(rows: Rows, options: ReadOptions) -> list[Sample]:
    """The first sample of each prompt, without what its row says about its response.

    Only the prompts of one group may share an id.
    """
    distinct: dict[tuple[str, Prompt], Sample] = {}
    first_by_id: dict[str, Sample] = {}
    for sample in read_samples(rows, options):
        first = first_by_id.setdefault(sample.prompt_id, sample)
        if first.prompt != sample.prompt and not sample.group:
            cause = f"its prompt_id names another prompt at {first.location}"
            raise InputError(sample.location, cause, "Make ids unique, or give --field group=prompt_id")
        if (sample.prompt_id, sample.prompt) not in distinct:
            _require_free_decoding(sample)
            distinct[sample.prompt_id, sample.prompt] = _remove_response(sample)
    if not distinct:
        raise InputError(rows.name, "there are no prompts", 'Give rows such as {"prompt": "..."}')
    return list(distinct.values())


def offer_tools(sample: Sample, schemas: list[Row], names: Iterable[str]) -> Sample:
    """A row's own tool definitions stay, and each must be among `names`. Any other row gets `schemas`."""
    messages, own_tools = without_tools(sample.prompt)
    if not own_tools:
        prompt = make_prompt(messages, tools=schemas)
        return replace(sample, prompt=prompt, fields=sample.fields | {"tools": schemas})
    offered = {
        tool["function"]["name"] if "function" in tool else str(tool.get("type")) for tool in own_tools
    }
    if missing := sorted(offered.difference(names)):
        cause = f"it offers the tool `{missing[0]}`, which --tools does not define"
        raise InputError(sample.location, cause, "Add a function of that name")
    return sample


def _remove_response(sample: Sample) -> Sample:
    """Where there are tools, the first logged turn stays, for `--judge tool_call:logged_action`."""
    row, first_turn = remove_response_fields(sample.fields), get_response_messages(sample.response)[:1]
    is_own_output = "draw_idx" in sample.fields
    if (
        sample.response
        and not is_own_output
        and (first_turn[0].tool_calls or without_tools(sample.prompt)[1])
    ):
        row.setdefault(LOGGED_ACTION, to_field(first_turn))
    return replace(sample, response="", fields=row, drop_reason=None, logged_response=None)


def _require_free_decoding(sample: Sample) -> None:
    """These fields of OpenAI's requests constrain the response, which sampling does not."""
    defaults = {"tool_choice": "auto", "response_format": {"type": "text"}}
    for name, default in defaults.items():
        value = structured(sample.fields.get(name))
        is_request_value = isinstance(value, dict) or name == "tool_choice"
        if value and value != default and is_request_value:
            cause = f"`{name}` is {value!r:.60}, and sampling cannot apply it"
            raise InputError(sample.location, cause, "Delete or rename the field to sample without it")

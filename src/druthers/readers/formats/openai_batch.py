"""OpenAI's batch files. The output has no prompts and comes in any order, so `custom_id` joins the two."""

from druthers.readers.formats.spans import Entries, get_metadata, read_call, read_output
from druthers.readers.messages import make_response
from druthers.readers.values import as_ids, structured
from druthers.records import Row, Sample, SpanRef


def read_request(row: Row) -> Entries:
    body = {"model": None} | structured(row["body"])
    fields = get_metadata(body.get("metadata")) | {"custom_id": row["custom_id"]}
    return [read_call(body, None, SpanRef("request", as_ids(row["custom_id"])), "no_reply", fields=fields)]


def read_reply(row: Row) -> Entries:
    """Of several choices, the n-th (from 0) has the id `custom_id/n`."""
    request, response = as_ids(row["custom_id"]), structured(row["response"]) or {}
    if row.get("error") or response.get("status_code") != 200:
        return [Sample("", "", drop_reason="failed_run", link=SpanRef("reply", request, request))]
    body = response["body"]
    bodies = [{"choices": [choice]} for choice in body["choices"]] if body.get("choices") else [body]
    entries: Entries = []
    for n, each in enumerate(bodies):
        messages, drop_reason = read_output(each)
        ids = request if len(bodies) == 1 else (f"{request[0]}/{n}",)
        entries.append(
            Sample(
                "", make_response(messages[-1:]), drop_reason=drop_reason, link=SpanRef("reply", ids, request)
            )
        )
    return entries

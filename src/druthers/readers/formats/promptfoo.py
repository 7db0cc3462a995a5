"""promptfoo's results. Runs group by the rendered prompt, since one test can use several templates."""

from druthers.readers.formats.spans import Entries, get_finish_drop_reason, get_metadata
from druthers.readers.messages import decode_messages, make_prompt, make_response, turns
from druthers.readers.values import as_text, at
from druthers.records import Row, Sample, digest

CALL_FAILED = 2  # a failed assertion is 1, and also fills `error`


def read_result(row: Row) -> Entries:
    response, grading = row.get("response") or {}, row.get("gradingResult") or {}
    checks = grading.get("componentResults") or ()
    # With no assertion every result scores 1, which says nothing.
    graded = grading and (checks or grading.get("reason") != "No assertions")
    drop_reason = get_finish_drop_reason(response.get("finishReason"))
    if row.get("failureReason") == CALL_FAILED or response.get("error"):
        drop_reason = "failed_run"
    elif any(at(check, "metadata.graderError") for check in checks):
        drop_reason = "judge_failure"
    elif grading and not graded:
        drop_reason = "no_assertions"
    # The assertions are the rubric, so only results under the same ones compare.
    rubric = [[at(check, f"assertion.{name}") for name in ("type", "value", "provider")] for check in checks]
    output = response.get("output")
    if isinstance(output, list) and output and isinstance(output[0], dict) and "function" in output[0]:
        output = {"role": "assistant", "tool_calls": output}
    sample = Sample(
        make_prompt(turns(decode_messages(as_text(row["prompt"]["raw"])), "user")),
        make_response(turns(output, "assistant")),
        get_metadata(row.get("vars")),
        {"score": row.get("score") if graded else None},
        row.get("namedScores") or {},
        judge=digest(sorted(map(as_text, rubric))),
        passed=row.get("success") is not False,
        drop_reason=drop_reason,
    )
    return [sample]

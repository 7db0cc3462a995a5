"""The options that say how to read a log, which all commands share."""

from collections.abc import Mapping
from typing import NamedTuple

from druthers.errors import require
from druthers.readers.score_values import Named, parse_mapping, parse_scales, parse_weights
from druthers.records import Scale

LOGGER, TARGETS = "base_policy_logprob", "target_policy_logprobs"
SCORE_SCOPES = ("turn", "episode")
# The names under which a table has each canonical field without --field, in order of precedence.
# Only unambiguous names are listed: a guess such as `input` could silently omit half of a prompt.
FIELD_NAMES = {
    "prompt": ("prompt",),
    "response": ("response",),
    "messages": ("messages", "conversations", "conversation", "traj"),
    "system": ("system", "system_prompt", "system_message"),
    "history": ("history", "chat_history"),
    "tools": ("tools", "functions"),
    "context": (
        *("retrieved_contexts", "retrieval_context", "retrieved_context"),
        *("contexts", "documents", "context"),
    ),
    "media": ("image", "images", "image_url", "audio", "audios", "video", "videos"),
    "group": (),
    "score": ("score", "scores"),
    "thumb": ("thumb", "thumbs", "user_feedback", "kto_tag"),
    "correction": ("correction", "corrected_response"),
    "judge": ("judge", "judge_model", "judge_version", "evaluator", "evaluator_model", "grader", "rubric"),
    "task_type": ("task_type",),
    "finish_reason": ("finish_reason", "stop_reason", "done_reason", "status"),
    "truncated": ("truncated",),
    "error": ("error",),
    "judge_error": ("judge_error",),
    "id": ("custom_id", "run_id", "trace_id", "span_id", "request_id", "response_id", "id"),
    "policy": ("policy", "target_policy"),
    **{name: (name,) for name in ("prompt_id", "judge_score", "oracle_label", "reference", LOGGER, TARGETS)},
}


class ReadOptions(NamedTuple):
    mapping: Mapping[str, str] = {}  # --field; an empty path says that the file lacks that field
    weights: Mapping[str, float] = {}  # --score
    scales: Mapping[str, Scale] = {}  # --scale
    score_scope: str = "turn"
    required: tuple[str, ...] = ("prompt", "response")  # a table row without one of them is an error
    reads_scores: bool = True
    # Whether an unscored conversation that ends on a user turn or a tool result is a prompt as a whole.
    reads_open_conversations: bool = False
    skips_unreadable: bool = False  # such a row is otherwise an error
    has_side_file: bool = False

    @property
    def score_names(self) -> tuple[str, ...]:
        """The scores that the user named. Without any, a row's default score is read."""
        return tuple(self.weights)


def parse_read_options(
    field: Named = None, score_scope: str = "turn", score: Named = None, scale: Named | float = None
) -> ReadOptions:
    require(score_scope in SCORE_SCOPES, "--score-scope", score_scope, " or ".join(SCORE_SCOPES))
    mapping = parse_mapping(field, FIELD_NAMES)
    weights = parse_weights(score) | parse_weights(mapping.pop("score", None))
    return ReadOptions(mapping, weights, parse_scales(scale), score_scope)


def parse_evaluation_options(
    field: Named, score_scope: str, score: Named, scale: Named | float
) -> ReadOptions:
    """A row may then be a score or a label alone, without any text."""
    return parse_read_options(field, score_scope, score, scale)._replace(required=())


def parse_text_options(field: Named, score_scope: str, required: tuple[str, ...]) -> ReadOptions:
    """For commands that use a log's texts and not its scores."""
    return parse_read_options(field, score_scope)._replace(required=required, reads_scores=False)

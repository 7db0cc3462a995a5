"""The types that cross packages."""

from collections.abc import Sequence
from hashlib import blake2b
from typing import Any, Literal, NamedTuple

import msgspec


class ToolCall(msgspec.Struct, frozen=True):
    id: str
    name: str
    arguments: str  # JSON


class Message(msgspec.Struct, frozen=True, omit_defaults=True):
    role: str
    content: str
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""
    is_target: bool = True  # false for an assistant turn of a response that is context only


# The tools on offer are part of the input, so they open the prompt as a message whose content is their JSON.
TOOLS = "tools"
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
CHAT_TEMPLATE_FILE = "chat_template.jinja"

Prompt = str | tuple[Message, ...]
Response = str | tuple[Message, ...]  # text is the case of one assistant message without tool calls
Row = dict[str, Any]


class Location(NamedTuple):
    file: str
    line: int
    record: int = 0  # from 1, where one JSON value holds many records

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}" + (f", record {self.record}" if self.record else "")


class Scale(NamedTuple):
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.low:g}-{self.high:g}"


UNIT, TEN = Scale(0, 1), Scale(0, 10)


class SpanRef(msgspec.Struct, gc=False):
    """How other rows refer to a sample.

    A `call` is one answer of a model. A `wrapper` (a trace, chain or agent) has calls beneath it, and a
    `step` is any other span. A `reply` takes its prompt from the `request` with its id.
    """

    kind: Literal["call", "wrapper", "step", "request", "reply", "correction"]
    ids: tuple[str, ...]
    parents: tuple[str, ...] = ()
    time: str = ""  # sorts as the calls of one trace happened
    turn_keys: tuple[int, ...] = ()  # a hash of each assistant turn of the response
    group: str = ""  # the value of --field group, which the spans beneath inherit


class Sample(msgspec.Struct, gc=False):
    """One attempt at one task. A draft-and-revise run is one sample per round."""

    prompt: Prompt  # the model's whole input; empty when the row has none
    response: Response
    fields: Row = {}  # the row, with the user's other fields
    scores: Row = {}  # as logged, by name
    dimensions: Row = {}  # further values, which count only when --score names them
    judge: str = ""
    scale: Scale | None = None  # where the format fixes it
    task_type: str = "unknown"
    passed: bool = True
    drop_reason: str | None = None  # why the log itself says not to trust the response or its score
    round: int = 1
    continues: bool = False  # the run of the sample before
    feedback: str = ""  # what prompted the next round
    corrects: bool = False  # a user wrote this in place of the run's response
    context: str = ""  # the retrieved text that the reader inserted into the prompt
    group: str = ""
    link: SpanRef | None = None
    has_response: bool = True
    logged_response: Any = None  # the row's own value, where `response` was parsed from it
    # The keys of `fields` that `prompt` and `response` replace in a written row. None keeps the row as it is.
    replaced_keys: tuple[str, ...] | None = ()
    # Set by `readers.samples`.
    location: Location = Location("", 0)
    prompt_id: str = ""
    policy: str = ""

    @property
    def is_truncated(self) -> bool:
        return self.drop_reason == "truncated"


class Score(msgspec.Struct, gc=False):
    """A score logged apart from its answer, which has the first of `targets` that is anyone's id."""

    targets: tuple[str, ...]
    name: str
    value: Any
    judge: str = ""
    summary: bool = False  # a copy on the run itself, which the full record replaces


class Preference(NamedTuple):
    """Indices into a group's samples."""

    chosen: int
    rejected: int
    score_delta: float | None = None
    margin: float = 0  # by which a reward model must prefer the chosen sample


class Group(msgspec.Struct):
    """The samples that may be compared. Either `pairs` ranks them, or each is an example by itself."""

    samples: list[Sample]
    pairs: list[Preference] = []
    scores: list[float | None] = []  # of each sample, from 0 to 1; a KTO label is 0 or 1


class DroppedRow(msgspec.Struct, omit_defaults=True):
    """A row, or one round of it, that was left out."""

    file: str
    line: int
    reason: str
    record: int = 0
    round: int = 0
    detail: str = ""


class Missing(NamedTuple):
    """Why there is no result. It is never a low score, a tie or a loss."""

    cause: str  # one word, to count by
    detail: str


class Usage(msgspec.Struct):
    """What models did in this run, without what came from a cache."""

    calls: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0

    def add(self, prompt_tokens: int, completion_tokens: int, calls: int = 1) -> None:
        self.calls += calls
        self.prompt_tokens += prompt_tokens
        self.completion_tokens += completion_tokens

    def taken(self) -> Usage:
        """A copy, after which this counts from zero."""
        copy = msgspec.structs.replace(self)
        self.calls = self.prompt_tokens = self.completion_tokens = 0
        return copy


class Result(msgspec.Struct):
    """What a command returns."""

    def to_dict(self) -> Row:
        """The object that `--json` prints."""
        printed: Row = msgspec.json.decode(msgspec.json.encode(self))
        return printed


def as_messages(prompt: Prompt) -> tuple[Message, ...]:
    return (Message("user", prompt),) if isinstance(prompt, str) else prompt


def get_response_messages(response: Response) -> tuple[Message, ...]:
    return (Message("assistant", response),) if isinstance(response, str) else response


def get_target_indices(messages: Sequence[Message]) -> list[int]:
    """The assistant turns of a response that are trained and scored."""
    return [index for index, turn in enumerate(messages) if turn.role == "assistant" and turn.is_target]


def as_transcript(value: Prompt | Response) -> str:
    """One text for a judge or a rater, which names the roles if there are several messages.

    Tool calls appear without their ids, whose style would reveal the backend.
    """
    if isinstance(value, str):
        return value
    blocks = []
    for message in value:
        calls = [as_json({"name": c.name, "arguments": msgspec.Raw(c.arguments)}) for c in message.tool_calls]
        body = "\n".join([message.content, *calls] if message.content else calls)
        blocks.append(f"{message.role}: {body}" if len(value) > 1 else body)
    return "\n\n".join(blocks)


def without_tools(prompt: Prompt) -> tuple[tuple[Message, ...], list[Row]]:
    """The turns, and apart from them the tools on offer."""
    messages = as_messages(prompt)
    if messages and messages[0].role == TOOLS:
        return messages[1:], msgspec.json.decode(messages[0].content)
    return messages, []


def chat_row(message: Message, parsed_arguments: bool) -> Row:
    """OpenAI's message shape. Chat templates want a call's arguments parsed; OpenAI wants JSON."""
    row: Row = {"role": message.role, "content": message.content}
    for call in message.tool_calls:
        arguments = msgspec.json.decode(call.arguments) if parsed_arguments else call.arguments
        function = {"name": call.name, "arguments": arguments}
        row.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
    if message.tool_call_id:
        row["tool_call_id"] = message.tool_call_id
    if not message.is_target:
        row["weight"] = 0
    return row


def to_field(value: Prompt | Response) -> str | list[Row]:
    """Text or OpenAI's messages, as a row of samples holds them."""
    return value if isinstance(value, str) else [chat_row(turn, parsed_arguments=False) for turn in value]


def as_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def digest(value: object) -> str:
    """A stable hash of anything that JSON can hold."""
    return blake2b(msgspec.json.encode(value), digest_size=8).hexdigest()

"""The rows that each trainer takes. Plain texts arrive as ready JSON, and are never decoded."""

from typing import Any

import msgspec
from msgspec import Raw

from druthers.readers.columns import DIALOGUE, TOOL_USE, TOOLS_OFFERED
from druthers.records import TOOLS, Message, Prompt, Row, as_json, chat_row, without_tools

_decode_prompt = msgspec.json.Decoder(Prompt).decode

type Reply = Raw | tuple[Message, ...]  # the JSON of a text, or messages


class Standard:
    """TRL's plain strings. `prompt` and `answer` shape a text once, for all the rows that it is in."""

    name, irregular_from, parsed_arguments = "standard", TOOL_USE, True
    # The datasets in which the trainer cannot mask turns, so that a row has one assistant turn as its target.
    per_turn: tuple[str, ...] = ()

    def __init__(self, form: int) -> None:
        """`form` is the richest among the log's prompts and answers."""
        self.with_tools = form >= TOOLS_OFFERED
        self.regular = form < self.irregular_from  # whether all messages have the same fields

    def examples(self) -> dict[str, Row]:
        """A row of each dataset, with every column that it can have."""
        tools = [Message(TOOLS, '[{"name": ""}]')] * self.with_tools
        prompt = self.prompt(Raw(as_json([*tools, Message("user", "")] if tools else "")))
        answer = self.answer(Raw('""'))
        rows = {
            "sft": self.sft(prompt, answer),
            "dpo": self.dpo(prompt, answer, answer, 0.0, "", ""),
            "kto": self.kto(prompt, answer, True),
            "reward": self.reward(prompt, answer, 0.0),
            "trajectory": self.trajectory(prompt, [Raw('""')], [], 0.0),
        }
        return msgspec.json.decode(as_json(rows), type=dict)

    def prompt(self, text: Raw) -> Any:
        return text

    def answer(self, reply: Reply) -> Any:
        return reply

    def sft(self, prompt: Any, answer: Any) -> Row:
        return {"prompt": prompt, "completion": answer}

    def dpo(self, prompt: Any, chosen: Any, rejected: Any, gap: float, source: str, task_type: str) -> Row:
        return {
            "prompt": prompt,
            "chosen": chosen,
            "rejected": rejected,
            "score_delta": gap,
            "source": source,
            "task_type": task_type,
        }

    def reward(self, prompt: Any, answer: Any, score: float) -> Row:
        return {"prompt": prompt, "completion": answer, "score": score}

    def kto(self, prompt: Any, answer: Any, label: bool) -> Row:
        return {"prompt": prompt, "completion": answer, "label": label}

    def trajectory(self, prompt: Any, drafts: list[Reply], feedback: list[Raw], score: float) -> Row:
        return {"task": prompt, "turns": self.interleave(drafts, feedback), "final_score": score}

    def interleave(self, drafts: list[Reply], feedback: list[Raw]) -> list[Row]:
        """Draft, feedback, revision, and so on."""
        turns = self.format_reply(drafts[0])
        for request, draft in zip(feedback, drafts[1:], strict=True):
            turns += [{"role": "user", "content": request}, *self.format_reply(draft)]
        return turns

    def format_reply(self, reply: Reply) -> list[Row]:
        if isinstance(reply, tuple):
            return [chat_row(message, self.parsed_arguments) for message in reply]
        return [{"role": "assistant", "content": reply}]


class Conversational(Standard):
    """Messages, as TRL names them. A prompt is shaped as its turns and the row's other columns."""

    name = "conversational"

    def prompt(self, text: Raw) -> Any:
        messages, tools = without_tools(_decode_prompt(text))
        return [chat_row(message, self.parsed_arguments) for message in messages], self.columns(tools)

    def columns(self, tools: list[Row]) -> Row:
        """As a string, because tools have schemas of all shapes and a column must have one."""
        return {"tools": as_json(tools)} if self.with_tools else {}

    def answer(self, reply: Reply) -> Any:
        return self.format_reply(reply)

    def sft(self, prompt: Any, answer: Any) -> Row:
        return {"prompt": prompt[0], "completion": answer, **prompt[1]}

    def dpo(self, prompt: Any, chosen: Any, rejected: Any, gap: float, source: str, task_type: str) -> Row:
        return super().dpo(prompt[0], chosen, rejected, gap, source, task_type) | dict(prompt[1])

    def reward(self, prompt: Any, answer: Any, score: float) -> Row:
        return {"prompt": prompt[0], "completion": answer, "score": score, **prompt[1]}

    def kto(self, prompt: Any, answer: Any, label: bool) -> Row:
        return {"prompt": prompt[0], "completion": answer, "label": label, **prompt[1]}

    def trajectory(self, prompt: Any, drafts: list[Reply], feedback: list[Raw], score: float) -> Row:
        return super().trajectory(prompt[0], drafts, feedback, score) | dict(prompt[1])


class Trl(Conversational):
    """TRL's DPO and KTO trainers put every token of a completion in the loss, as its SFT does by default."""

    name, per_turn = "trl", ("sft", "dpo", "kto")


class OpenAI(Conversational):
    name, parsed_arguments, irregular_from = "openai", False, DIALOGUE
    per_turn: tuple[str, ...] = ("dpo",)

    def columns(self, tools: list[Row]) -> Row:
        return {"tools": tools} if tools else {}

    def sft(self, prompt: Any, answer: Any) -> Row:
        """The prompt's assistant turns were not scored, so they stay out of the loss."""
        context = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in prompt[0]]
        return {"messages": context + answer, **prompt[1]}

    def dpo(self, prompt: Any, chosen: Any, rejected: Any, gap: float, source: str, task_type: str) -> Row:
        request = {"messages": prompt[0], **prompt[1]}
        return {"input": request, "preferred_output": chosen, "non_preferred_output": rejected}

    def trajectory(self, prompt: Any, drafts: list[Reply], feedback: list[Raw], score: float) -> Row:
        turns, revision = self.interleave(drafts, feedback), self.format_reply(drafts[-1])
        return self.sft((prompt[0] + turns[: -len(revision)], prompt[1]), revision)


class Axolotl(OpenAI):
    name, per_turn = "axolotl", ("dpo", "kto")
    columns = Conversational.columns

    def dpo(self, prompt: Any, chosen: Any, rejected: Any, gap: float, source: str, task_type: str) -> Row:
        described = {"score_delta": gap, "source": source, "task_type": task_type}
        return {"messages": prompt[0], "chosen": chosen[0], "rejected": rejected[0], **described}


class LlamaFactory(Standard):
    """ShareGPT's turns, which must alternate and begin with the user, or the trainer skips the row."""

    name, irregular_from = "llama-factory", TOOL_USE + 1
    per_turn = ("sft", "dpo", "kto", "reward")

    def __init__(self, form: int) -> None:
        super().__init__(form)
        # The trainer takes this as a setting. On the row, it tells `druthers train` the same.
        self._mask = {"mask_history": True} if form >= DIALOGUE else {}

    def prompt(self, text: Raw) -> Any:
        messages, tools = without_tools(_decode_prompt(text))
        turns: list[Row] = []
        for message in messages:
            if message.role == "assistant":
                turns += [{"from": "human", "value": ""}] * (1 - len(turns) % 2)
                turns.append(self.answer((message,)))
            elif message.role != "system" and len(turns) % 2:
                turns[-1]["value"] += "\n\n" + message.content
            elif message.role != "system":
                turns.append(
                    {"from": "human" if message.role == "user" else "observation", "value": message.content}
                )
        turns += [{"from": "human", "value": ""}] * (1 - len(turns) % 2)
        system = "\n\n".join(message.content for message in messages if message.role == "system")
        return turns, {
            "system": system,
            "tools": as_json([t.get("function", t) for t in tools]) if tools else "",
        }

    def answer(self, reply: Reply) -> Any:
        """Of an episode, only the last turn."""
        if not (isinstance(reply, tuple) and reply[-1].tool_calls):
            return {"from": "gpt", "value": reply[-1].content if isinstance(reply, tuple) else reply}
        calls = [{"name": call.name, "arguments": Raw(call.arguments)} for call in reply[-1].tool_calls]
        return {"from": "function_call", "value": as_json(calls if len(calls) > 1 else calls[0])}

    def sft(self, prompt: Any, answer: Any) -> Row:
        return {"conversations": [*prompt[0], answer], **prompt[1], **self._mask}

    def dpo(self, prompt: Any, chosen: Any, rejected: Any, gap: float, source: str, task_type: str) -> Row:
        row = super().dpo(prompt[0], chosen, rejected, gap, source, task_type)
        return {"conversations": row.pop("prompt"), **row, **prompt[1]}

    def reward(self, prompt: Any, answer: Any, score: float) -> Row:
        return self.sft(prompt, answer) | {"score": score}

    def kto(self, prompt: Any, answer: Any, label: bool) -> Row:
        return self.sft(prompt, answer) | {"kto_tag": label}

    def trajectory(self, prompt: Any, drafts: list[Reply], feedback: list[Raw], score: float) -> Row:
        turns = [*prompt[0], self.answer(drafts[0])]
        for request, draft in zip(feedback, drafts[1:], strict=True):
            turns += [{"from": "human", "value": request}, self.answer(draft)]
        return {"conversations": turns, **prompt[1], "final_score": score}


SHAPES = {shape.name: shape for shape in (Standard, Conversational, Trl, OpenAI, LlamaFactory, Axolotl)}

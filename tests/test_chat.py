from datetime import datetime

import pytest
from helpers import REAL_MODEL
from tiny import read_trl_template, tiny_tokenizer
from transformers import AutoTokenizer

from druthers import InputError
from druthers.models import chat as chat_module
from druthers.models.chat import ChatFormat
from druthers.records import Message

CHAT = (
    Message("system", "Be brief."),
    Message("user", "Hi"),
    Message("assistant", "Hello"),
    Message("user", "2+2?"),
)


@pytest.mark.parametrize("prompt", ["2+2?", CHAT])
def test_ids_are_the_templates_own_and_training_sees_the_sampling_context(prompt):
    tokenizer = AutoTokenizer.from_pretrained(REAL_MODEL)
    chat = ChatFormat(tokenizer)
    ((tokens,),) = chat.tokenize(prompt, ["It is 4."])
    turns = CHAT[-1:] if isinstance(prompt, str) else CHAT
    messages = [{"role": m.role, "content": m.content} for m in (*turns, Message("assistant", "It is 4."))]
    assert list(tokens.ids) == tokenizer.apply_chat_template(messages)["input_ids"]
    assert list(tokens.ids[: tokens.start]) == chat.prompt_ids(prompt)
    assert tokenizer.decode(tokens.ids[tokens.start :]) == "It is 4.<|im_end|>\n"


@pytest.mark.parametrize(("prompt", "response"), [("Q:", "A"), ("<s>Q:", "A</s>")])
def test_plain_text_has_one_bos_and_one_eos(prompt, response):
    tokenizer = tiny_tokenizer(template=None, adds_bos=True)
    ((tokens,),) = ChatFormat(tokenizer).tokenize(prompt, [response])
    assert tokenizer.decode(tokens.ids) == "<s>Q:A</s>"


def test_a_prompt_that_is_already_templated_is_not_wrapped_again():
    chat = ChatFormat(tiny_tokenizer())
    assert chat.prompt_ids("<s>user\nHi</s>\n<s>assistant\n") == chat.prompt_ids("Hi")


def test_a_token_that_merges_across_the_join_belongs_to_the_response():
    tokenizer = tiny_tokenizer(template=None)
    (merged,), (plain,) = ChatFormat(tokenizer).tokenize("Cost: ", ["4", "$4"])
    assert [tokenizer.decode(t.ids[t.start :]) for t in (merged, plain)] == [" 4</s>", " $4</s>"]
    assert list(merged.ids) == tokenizer("Cost: 4</s>")["input_ids"]


def test_turns_need_a_chat_template():
    with pytest.raises(InputError, match="no chat template"):
        ChatFormat(tiny_tokenizer(template=None)).prompt_ids(CHAT)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("llama3_2", "03 Feb 2001"), ("smollm3", "03 February 2001"), ("gptoss", "2001-02-03")],
)
def test_a_template_prints_the_date_on_which_the_command_started(name, expected, monkeypatch):
    class FrozenDatetime(datetime):
        @classmethod
        def now(cls):
            return cls(2001, 2, 3)

    monkeypatch.setattr(chat_module, "datetime", FrozenDatetime)
    tokenizer = tiny_tokenizer(read_trl_template(name))
    assert expected in tokenizer.decode(ChatFormat(tokenizer).prompt_ids("Hi"))

"""A Modelfile whose template renders chats as the model's own does.

Ollama has its own template language, and picks a near match for a model that comes without one. So the
pieces between the turns are read off the real template.
"""

import json
import re

from druthers.errors import InputError
from druthers.models.chat import ChatFormat
from druthers.records import Message

SYSTEM, QUESTION, ANSWER, LATER = (
    Message(role, f"§{n}§") for n, role in enumerate(("system", "user", "assistant", "user"))
)


def modelfile(chat: ChatFormat, weights: str) -> str:
    if not chat.tokenizer.chat_template:
        return f"FROM ./{weights}\n"
    opening, last = _between(chat, QUESTION)
    _, asked, answered, _ = _between(chat, QUESTION, ANSWER, LATER)
    try:
        before_system, after_system, _ = _between(chat, SYSTEM, QUESTION)
    except InputError, ValueError:  # the template takes no system message, so it opens the question
        before_system, after_system = opening, "\n\n"
    if (added := chat.tokenizer.bos_token) and chat.tokenizer.encode("a")[0] == chat.tokenizer.bos_token_id:
        opening, before_system = (
            opening.removeprefix(added),
            before_system.removeprefix(added),
        )  # Ollama adds it
    template = (
        f"{{{{ if .System }}}}{_text(before_system)}{{{{ .System }}}}{_text(after_system)}"
        f"{{{{ else }}}}{_text(opening)}{{{{ end }}}}"
        '{{ range $n, $turn := .Messages }}{{ if eq .Role "user" }}{{ .Content }}'
        f"{{{{ if eq (len (slice $.Messages $n)) 1 }}}}{_text(last)}{{{{ else }}}}{_text(asked)}{{{{ end }}}}"
        f'{{{{ else if eq .Role "assistant" }}}}{{{{ .Content }}}}{_text(answered)}{{{{ end }}}}{{{{ end }}}}'
    )
    stop = (
        f"PARAMETER stop {json.dumps(end, ensure_ascii=False)}\n"
        if (end := chat.end_of_turn(answered))
        else ""
    )
    return f'FROM ./{weights}\nTEMPLATE """{template}"""\n{stop}'


def _between(chat: ChatFormat, *turns: Message) -> list[str]:
    return re.split(r"§\d§", chat.render(turns, open_answer=True))


def _text(text: str) -> str:
    """As a quoted string, so that no brace or quote in it acts on the template."""
    return "{{ " + json.dumps(text, ensure_ascii=False).replace('\\"', "\\x22") + " }}" if text else ""

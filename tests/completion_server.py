"""A stand-in for completion servers: a tiny real model behind each service's documented reply."""

import json
import threading

import torch
from stand_in import JsonHandler, StandIn
from transformers import AutoModelForCausalLM, AutoTokenizer

TEXT_ONLY = ("together", "adds an opening token", "shifted")


class CompletionServer(StandIn):
    """`interfere(text)` may return a (status, body, headers) to send in place of the reply."""

    def __init__(self, folder, flavour):
        super().__init__(Handler)
        self.model = AutoModelForCausalLM.from_pretrained(folder)
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.flavour, self.interfere = flavour, lambda text: None
        self.requests, self.models, self.lock = [], [], threading.Lock()
        self.name = f"{folder}@{self.url}/v1"

    def reply(self, request):
        prompt, flavour = request["prompt"], self.flavour
        if flavour in TEXT_ONLY and not isinstance(prompt, str):
            return 400, {"error": {"message": "prompt must be a string"}}, {}
        ids = self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        ids = [0] * (flavour == "adds an opening token") + ids
        if interference := self.interfere(text := self.tokenizer.decode(ids)):
            return interference
        with torch.no_grad():
            table = self.model(torch.tensor([[*ids, 7]])).logits[0].log_softmax(1)
        tokens, rows = [*ids, 7], table[1:] if flavour == "shifted" else table[:-1]
        texts = [self.tokenizer.decode([id_]) for id_ in tokens]
        values = [None, *(row[id_].item() for row, id_ in zip(rows, tokens[1:], strict=True))]
        tops = [None, *({f"#{row.argmax()}": row.max().item()} for row in rows)]
        if "underflow" in text:
            values[-2] = -9999.0
        legacy = {
            "tokens": texts,
            "token_logprobs": values,
            "top_logprobs": tops,
            "text_offset": [-1] * len(tokens),
        }
        content = [
            {"token": token, "token_id": id_, "logprob": value or 0.0, "top_logprobs": []}
            for token, id_, value in zip(texts, tokens, values, strict=True)
        ]
        choice = {
            "fireworks": {"logprobs": legacy | {"token_ids": tokens}},
            "fireworks, as a list": {"logprobs": {"content": content}},
            "vllm": {"logprobs": legacy | {"tokens": ["\ufffd"] * len(tokens)}, "prompt_token_ids": ids},
            "other tokens": {"logprobs": legacy | {"token_ids": [id_ + 1 for id_ in tokens]}},
            "llama-server": {"logprobs": {"content": content[-1:]}},
            "ollama": {"logprobs": {name: column[-1:] for name, column in legacy.items()}},
            "transformers serve": {"logprobs": None},
        }.get(flavour, {"logprobs": legacy})
        body = {"choices": [choice], "usage": {"prompt_tokens": len(ids), "completion_tokens": 1}}
        if flavour == "together":
            echoed = {"tokens": texts[:-1], "token_logprobs": values[:-1], "token_ids": list(map(float, ids))}
            body = {"choices": [{"logprobs": {"tokens": texts[-1:]}}], "prompt": [{"logprobs": echoed}]}
        return 200, body, {}


class Handler(JsonHandler):
    def do_GET(self):
        self.send(200, {"data": self.server.models})

    def do_POST(self):
        request = json.loads(self.body())
        with self.server.lock:
            self.server.requests.append(dict(self.headers))
            status, body, headers = self.server.reply(request)
        self.send(status, body, headers)

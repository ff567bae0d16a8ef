"""Conversations that go on whatever happens, and a note of all that each request was given."""

import json
import random
import time
from dataclasses import dataclass, field

import requests

from cairn_bench.workload import Workload
from cairn_engines.wire import CHAT_PATH, bearer
from tests.rigs.scripted_model import scripted_model

# Several times what the longest chain of faults can cost a request.
HANG_S = 120


@dataclass
class Outcome:
    url: str
    body: dict
    ending: str = "short"
    """`whole`, `error`, `broken` for a lost connection, `left`, `hung`, or `short` for a clean end with no verdict."""
    status: int | None = None
    error: str = ""
    finish_reason: str | None = None
    message: dict = field(default_factory=lambda: {"role": "assistant", "content": "", "reasoning_content": ""})
    logprobs: list = field(default_factory=list)
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    started_at: float = field(default_factory=time.monotonic)
    ended_at: float = 0

    def take(self, chunk):
        if chunk.get("error"):
            self.ending, self.status, self.error = "error", chunk["error"]["code"], chunk["error"]["message"]
        usage = chunk.get("usage") or {}
        self.prompt_tokens, self.output_tokens = usage.get("prompt_tokens", 0), usage.get("completion_tokens", 0)
        self.cached_tokens = usage.get("prompt_tokens_details", {}).get("cached_tokens", 0)
        for choice in chunk.get("choices") or ():
            said = choice.get("delta") or choice.get("message") or {}
            for name in ("content", "reasoning_content"):
                self.message[name] += said.get(name) or ""
            for token in (choice.get("logprobs") or {}).get("content") or ():
                self.logprobs.append({other["id"]: other["logprob"] for other in token["top_logprobs"]})
            self.finish_reason = choice.get("finish_reason") or self.finish_reason


def ask(url, body, headers, *, leave=False):
    outcome = Outcome(url, body)
    try:
        patience_s = 0.05 if leave and not body["stream"] else HANG_S
        with requests.post(url + CHAT_PATH, json=body, headers=headers, stream=True, timeout=patience_s) as response:
            outcome.status = response.status_code
            if response.headers["content-type"] == "text/event-stream":
                _read_stream(response, outcome, leave)
            else:
                outcome.ending = "whole"
                outcome.take(response.json())
    except requests.RequestException as error:
        outcome.ending = "left" if leave else "hung" if "timed out" in str(error) else "broken"
    outcome.ended_at = time.monotonic()
    return outcome


def _read_stream(response, outcome, leave):
    keep_alives = 0
    for line in response.iter_lines():
        keep_alives += line.startswith(b":")
        if line == b"data: [DONE]":
            outcome.ending = "whole"
        elif line.startswith(b"data: "):
            outcome.take(json.loads(line[6:]))
        if leave or keep_alives * 15 > HANG_S:
            outcome.ending = "left" if leave else "hung"
            return


def converse(seed, urls, key, outcomes, done, users=None):
    """Like an SDK, it asks again after a failure. Now and then it edits its history, or walks away."""
    chance, words = random.Random(seed), Workload(seed=seed)
    script = scripted_model(attentive=True).script
    while not done.is_set():
        settings = {"chat_template_kwargs": {"enable_thinking": chance.random() < 0.5}}
        messages = [{"role": "system", "content": Workload().text(str(chance.randrange(2)), 100)}]
        for _ in range(chance.randint(3, 8)):
            if len(messages) > 3 and chance.random() < 0.1:
                messages = messages[:-2]
            messages = [*messages, {"role": "user", "content": words.text(chance.random(), chance.choice((20, 150)))}]
            body = settings | {"model": "scripted", "messages": messages, "max_tokens": chance.randint(4, 16)}
            body |= {"temperature": 0, "logprobs": True, "top_logprobs": 8, "stream": chance.random() < 0.8}
            # The script's branches are tied, so the client picks one, or else rounding would.
            body["logit_bias"] = {str(token): -100 for token in chance.sample(list(script.values()), len(script) - 1)}
            body |= {"stream_options": {"include_usage": True}} if body["stream"] else {}
            while not done.is_set():
                sent = body | {"user": next(users)} if users else body
                outcomes.append(outcome := ask(chance.choice(urls), sent, bearer(key), leave=chance.random() < 0.04))
                if outcome.ending == "whole":
                    messages = [*messages, outcome.message]
                    break
                done.wait(0.3)

"""A coding agent on the official SDK, for the scripted model."""

import itertools
import re
from dataclasses import dataclass

import openai
import requests

from cairn_bench.workload import READ_TOOL, Workload
from cairn_worker.wire import bearer
from tests.rigs.scripted_model import scripted_model

_labels = itertools.count()


def words(tokens):
    """Text that no other call returns."""
    return Workload().text(str(next(_labels)), tokens)


def sdk(url, key="none"):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=120)


def steering(*, call, drift=False):
    return Workload(script=scripted_model().script, drift=drift).steering(call=call)


def counter(urls, name, token=""):
    """The sum of one of llama.cpp's own metrics."""
    pages = (requests.get(f"{url}/metrics", headers=bearer(token)).text for url in urls)
    return sum(round(float(re.search(rf"^llamacpp:{name} (\S+)", page, re.MULTILINE)[1])) for page in pages)


@dataclass
class Step:
    worker: str
    prefill_worker: str | None
    prompt_tokens: int
    waited: int


class Agent:
    def __init__(self, url, system=None, headers=None):
        self.url, self.headers = url, headers or {}
        self.messages = [{"role": "system", "content": system or words(300)}]

    def say(self, tokens=40, **options):
        self.messages.append({"role": "user", "content": words(tokens)})
        return self.ask(**options)

    def give_result(self, tokens=100, **options):
        call_id = self.messages[-1]["tool_calls"][0]["id"]
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": words(tokens)})
        return self.ask(**options)

    def request(self, *, call=False, drift=False, **fields):
        body = {"model": "scripted", "messages": self.messages, "tools": [READ_TOOL]}
        return body | steering(call=call, drift=drift) | fields

    def ask(self, headers=None, **options):
        completions = sdk(self.url).chat.completions.with_raw_response
        raw = completions.create(**self.request(**options), extra_headers=self.headers | (headers or {}))
        reply = raw.parse()
        self.messages.append(reply.choices[0].message.model_dump(exclude_none=True))
        waited = reply.usage.prompt_tokens - reply.usage.prompt_tokens_details.cached_tokens
        named = raw.headers
        return Step(named["x-cairn-worker"], named.get("x-cairn-prefill-worker"), reply.usage.prompt_tokens, waited)

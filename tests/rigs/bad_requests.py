"""Requests that a router must refuse, in each dialect, and a client that sends any bytes."""

import http.client
import json
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from cairn_prompt.bounded_json import MAX_DEPTH, MAX_ITEMS
from cairn_router.protocol.validation import MAX_BODY_BYTES, MAX_MESSAGES

USER = {"role": "user", "content": "Hi"}
_CHUNK_BYTES = 2**20


@dataclass(frozen=True)
class Chat:
    model: str
    path = "/v1/chat/completions"
    history, limit = "messages", "max_tokens"

    def body(self, history=(USER,), **fields):
        document = {"model": self.model, self.limit: 1, **fields, self.history: list(history)}
        return json.dumps(document, separators=(",", ":")).encode()

    def saying(self, text):
        return self.body([USER | {"content": text}])

    def showing(self, url):
        return self.body([USER | {"content": [self.image(url)]}])

    def calling(self, *arguments):
        """Each is JSON, as text."""
        return self.body([USER, *(one for n, text in enumerate(arguments) for one in self.step(f"call{n:05}", text))])

    def holding(self, raw):
        """In a field that Cairn does not know."""
        return b'{"unknown":%b,%b' % (raw, self.body()[1:])

    def image(self, url):
        return {"type": "image_url", "image_url": {"url": url}}

    def step(self, call_id, arguments, result="Done."):
        call = {"id": call_id, "type": "function", "function": {"name": "read", "arguments": arguments}}
        return [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call_id, "content": result},
        ]


class Responses(Chat):
    path = "/v1/responses"
    history, limit = "input", "max_output_tokens"

    def image(self, url):
        return {"type": "input_image", "image_url": url}

    def step(self, call_id, arguments, result="Done."):
        return [
            {"type": "function_call", "call_id": call_id, "name": "read", "arguments": arguments},
            {"type": "function_call_output", "call_id": call_id, "output": result},
        ]


class Messages(Chat):
    path = "/v1/messages"

    def calling(self, *arguments):
        """Here they are a part of the body, and may be deeper than `json` can write."""
        head, *rest = super().calling(*["0"] * len(arguments)).split(b'"input":0')
        return head + b"".join(b'"input":' + text.encode() + more for text, more in zip(arguments, rest, strict=True))

    def image(self, url):
        kind, _, data = url.removeprefix("data:").partition(";base64,")
        source = {"type": "base64", "media_type": kind, "data": data} if data else {"type": "url", "url": url}
        return {"type": "image", "source": source}

    def step(self, call_id, arguments, result="Done."):
        call = {"type": "tool_use", "id": call_id, "name": "read", "input": json.loads(arguments)}
        return [
            {"role": "assistant", "content": [call]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call_id, "content": result}]},
        ]


DIALECTS = (Chat, Responses, Messages)


def post(url, body, headers=None, *, chunked=False):
    """The status and the text of the response. Like the SDKs, it sends all of the body before it reads."""
    parts = urlsplit(url)
    pieces = (body[start : start + _CHUNK_BYTES] for start in range(0, len(body), _CHUNK_BYTES))
    with closing(http.client.HTTPConnection(parts.netloc, timeout=60)) as connection:
        connection.request("POST", parts.path, pieces if chunked else body, headers or {})
        response = connection.getresponse()
        return response.status, response.read().decode()


@dataclass(frozen=True)
class Refusal:
    name: str
    status: int
    cause: str
    body: Callable[[Chat], bytes]
    chunked: bool = False
    headers: dict = field(default_factory=dict)
    dialects: tuple = DIALECTS

    def is_given(self, status, text):
        return status == self.status and len(text) < 1000 and self.cause in json.loads(text)["error"]["message"]


def nested(depth):
    return '{"a":' * depth + "0" + "}" * depth


def objects(count):
    return '{"a":[' + "{}," * count + "0]}"


def _namespace(name, tools):
    return {"type": "namespace", "name": name, "tools": [{"type": "function", "name": f"f{n}"} for n in range(tools)]}


def _turns(count):
    return [USER, {"role": "assistant", "content": "Hi"}] * (count // 2) + [USER] * (count % 2)


_FULL = MAX_BODY_BYTES - 2**12
_DEEP, _MANY, _BROKEN = f"nested more than {MAX_DEPTH} deep", "1,200,000 keys and values", "not valid JSON"

REFUSALS = (
    Refusal("a body over 32 MiB", 413, "32 MiB", lambda api: api.saying("a" * MAX_BODY_BYTES)),
    Refusal("a chunked body over 32 MiB", 413, "32 MiB", lambda api: api.saying("a" * MAX_BODY_BYTES), chunked=True),
    Refusal("a length of 1 TB, and no body", 413, "32 MiB", lambda _: b"", headers={"content-length": str(10**12)}),
    Refusal("a header of 4 MiB", 431, "headers", Chat.body, headers={"x-long": "a" * 2**22}),
    Refusal("20,001 messages", 400, "20,000 messages", lambda api: api.body(_turns(MAX_MESSAGES + 1))),
    Refusal("230,000 messages", 400, "20,000 messages", lambda api: api.body(_turns(230_000))),
    Refusal("nesting of 129", 400, _DEEP, lambda api: api.holding(nested(MAX_DEPTH).encode())),
    Refusal("nesting of 100,000", 400, _DEEP, lambda api: api.holding(nested(10**5).encode())),
    Refusal("nesting of 100,000 in an input", 400, _DEEP, lambda api: api.calling(nested(10**5)), dialects=(Messages,)),
    Refusal("1,200,000 numbers", 413, _MANY, lambda api: api.holding(b"[%b0]" % (b"0," * MAX_ITEMS))),
    Refusal("32 MiB of empty objects", 413, _MANY, lambda api: api.holding(objects(_FULL // 3).encode())),
    Refusal("the same in tool arguments", 413, _MANY, lambda api: api.calling(objects(_FULL // 3))),
    Refusal("the same, spread over 20 calls", 413, _MANY, lambda api: api.calling(*[objects(_FULL // 61)] * 20)),
    Refusal(
        "1,001 fields",
        400,
        "over 1,000 fields",
        lambda api: api.body(**{f"x{n}": None for n in range(1001)}),
        dialects=(Chat,),
    ),
    Refusal("an https: image", 400, "data: URL", lambda api: api.showing("https://images.example/a.png")),
    Refusal("a file: image", 400, "data: URL", lambda api: api.showing("file:///images/a.png")),
    Refusal("no body", 400, _BROKEN, lambda _: b""),
    Refusal("bytes that are not UTF-8", 400, _BROKEN, lambda api: api.holding(b'"\xff"')),
    Refusal("32 MiB of text, cut short", 400, _BROKEN, lambda api: api.saying("a" * _FULL)[:-5]),
    Refusal("32 MiB of escapes, cut short", 400, _BROKEN, lambda api: api.saying('\\"' * (_FULL // 4))[:-5]),
    Refusal("32 MiB of halves of pairs", 413, "surrogate", lambda api: api.saying("\ud83d" * (_FULL // 6))),
    Refusal("a list for a body", 400, "Expected `object`", lambda _: b"[]"),
    Refusal("a role of 8 MiB", 400, ".role", lambda api: api.body([USER | {"role": "' - at `" * 2**20}])),
    Refusal(
        "10,001 tools in namespaces",
        400,
        "over 10,000 tools",
        lambda api: api.body(tools=[_namespace("a", 10_000), _namespace("b", 1)]),
        dialects=(Responses,),
    ),
    Refusal(
        "a name of 1 MiB for 10,000 tools",
        400,
        "$.tools[0].name",
        lambda api: api.body(tools=[_namespace("a" * 2**20, 10_000)]),
        dialects=(Responses,),
    ),
)

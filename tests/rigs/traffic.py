"""Steady traffic from agents that never retry, for finding out whether anything they can see goes wrong."""

import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, field

from tests.rigs.agent import sdk, steering, words


@dataclass
class Traffic:
    served: list = field(default_factory=list)
    """The decode and prefill worker of each request."""
    failures: list = field(default_factory=list)


@contextmanager
def steady_traffic(url, key, model="scripted", agents=2):
    traffic, done = Traffic(), threading.Event()

    def agent():
        completions, messages = sdk(url, key).chat.completions, []
        while not done.is_set():
            messages = [*(messages if len(messages) < 6 else []), {"role": "user", "content": words(150)}]
            try:
                stream = completions.create(model=model, messages=messages, stream=True, **steering(call=False))
                choices = [choice for chunk in stream for choice in chunk.choices]
                assert choices[-1].finish_reason == "stop"
                messages.append({"role": "assistant", "content": "".join(c.delta.content or "" for c in choices)})
                headers = stream.response.headers
                traffic.served.append((headers["x-cairn-worker"], headers.get("x-cairn-prefill-worker")))
            except Exception as error:
                traffic.failures.append(f"{time.strftime('%X')} {error!r} {error.__cause__!r}")
            time.sleep(0.2)

    threads = [threading.Thread(target=agent) for _ in range(agents)]
    for thread in threads:
        thread.start()
    try:
        yield traffic
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert not traffic.failures, traffic.failures
    assert traffic.served


def endless_stream(cairn, **fields):
    """The scripted model, kept from ending, writes until its context is full."""
    messages = [{"role": "user", "content": "Hello"}]
    completions = sdk(cairn.url, cairn.key).chat.completions
    return completions.create(
        model="scripted",
        messages=messages,
        stream=True,
        extra_body={"ignore_eos": True},
        **steering(call=False),
        **fields,
    )

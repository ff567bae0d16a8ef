"""The coding agent, for each model on vLLM, and a way to tell whether two paths gave a model the same context."""

import uuid

import requests

from tests.rigs.agent import Agent
from tests.rigs.script import CLOSE_CALL, END_THINK, OPEN_CALL

THOUGHT = "Let me read the notes first, and then work out what they mean for the parser, one line after another."
ANSWER = "The notes say that we understand nothing of it yet, so the next step is to write a small test for each case."

_UNDERSTAND, _OFF_SCRIPT = 1044, 30000
_PROBE = {"logit_bias": {str(_OFF_SCRIPT): 100}, "max_tokens": 8, "temperature": 0, "logprobs": True}
ROUNDING = 0.001


class DenseAgent(Agent):
    """SmolLM2 knows nothing of the template's format, so a grammar holds it to the text. It picks the tokens."""

    thought = THOUGHT

    def request(self, *, call=False, drift=False, **fields):
        text = self.thought + END_THINK + (f"{OPEN_CALL}notes{CLOSE_CALL}" if call else ANSWER)
        bias = {str(_UNDERSTAND): -100} if drift else {}
        steering = {"logit_bias": bias, "temperature": 0, "extra_body": {"structured_outputs": {"choice": [text]}}}
        return super().request() | steering | fields


AGENTS = {"dense": DenseAgent, "hybrid": Agent, "sliding": DenseAgent}


def probe(agent, **headers):
    """The response to the agent's messages as they are, with the model held to a token that is off its script."""
    body = Agent.request(agent, **_PROBE, return_token_ids=True)
    return requests.post(f"{agent.url}/v1/chat/completions", json=body, headers=headers, timeout=600)


def distance(one, other):
    """The largest difference between the log-probabilities in two probes."""
    assert one.ok, one.text
    assert other.ok, other.text
    ours, theirs = ([t["logprob"] for t in r.json()["choices"][0]["logprobs"]["content"]] for r in (one, other))
    assert len(ours) == 8
    # The first comes after a token of the script, where the hybrid's logits are large, and rounded more coarsely.
    return max(abs(a - b) for a, b in zip(ours[1:], theirs[1:], strict=True))


def cold(agent):
    return probe(agent, **{"x-cairn-cold": "1"})


def from_nothing(server, agent, response):
    """The same probe, straight to a server, with no cache. Unlike `cold`, it keeps any tokens that were spliced in."""
    assert response.ok, response.text
    tokens = response.json()["prompt_token_ids"]
    assert server.post("/detokenize", {"tokens": tokens}).json()["prompt"] == agent.rendered()
    fresh = {"cache_salt": uuid.uuid4().hex, "kv_transfer_params": {"prompt_token_ids": tokens}}
    return server.post("/v1/chat/completions", Agent.request(agent, **_PROBE, **fresh))


def waited(response):
    usage = response.json()["usage"]
    return usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]

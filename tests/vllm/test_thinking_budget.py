"""Messages' `budget_tokens`, which vLLM refuses unless it has a reasoning parser."""

from tests.integration.router.test_dialects import HELLO, claude
from tests.rigs.vllm.servers import MODELS, route_over, vllm_servers


def first_words(router, budget):
    """Up to the end of any reasoning."""
    fields = {"thinking": {"type": "enabled", "budget_tokens": budget}, "temperature": 0}
    reply = claude(router.url).messages.create(model="scripted", messages=HELLO, max_tokens=16, extra_body=fields)
    block = reply.content[0]
    return (block.thinking if block.type == "thinking" else block.text).partition("</think>")[0].split()


def test_thinking_keeps_to_its_budget():
    with vllm_servers("hybrid", "decode") as servers, route_over(servers, ()) as router:
        assert len(first_words(router, 1024)) == 16
        # vLLM 0.33 may let one more token through, and 0.36 stops one short.
        assert len(first_words(router, 5)) in ((5, 6) if "0.33" in str(MODELS) else (4,))


def test_a_server_that_cannot_limit_thinking_answers_all_the_same():
    def without_parser(arguments):
        return [word for word in arguments if not word.startswith("--reasoning-parser=")]

    with vllm_servers("dense", "decode", amend=without_parser) as servers, route_over(servers, ()) as router:
        assert len(first_words(router, 3)) > 3
        assert "`budget_tokens` has no effect" in router.output

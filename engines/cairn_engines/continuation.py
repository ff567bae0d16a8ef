"""What all engines need to go on with another worker's reply, whose start they are given as a part of the prompt."""

from collections.abc import Callable
from functools import partial

from cairn_engines.adapter import Begun, CannotContinue
from cairn_engines.no_output import without_output
from cairn_engines.wire import LIMIT_FIELDS
from cairn_prompt import Json
from cairn_prompt.unfinished import Writer, written

MAX_CHARACTERS = 2_000_000
"""Of a reply that is continued, about half a million tokens. It is compared and parsed in the router's own loop."""
_LIMITS = (*LIMIT_FIELDS, "n_predict")

Amend = Callable[[Json], None]


async def written_text(begun: Begun, chat: Json, prompt: str, writer: Writer) -> str:
    if (text := await written(begun.reply, begun.reasoning_field, chat, prompt, writer)) is None:
        raise CannotContinue("its chat template cannot show an unfinished reply")
    return text


def after_output(body: Json, tokens: int) -> tuple[Json, Amend]:
    """The request once so many tokens of its reply are in its prompt, and what makes each chunk's usage the whole's."""
    left = {name: body[name] - tokens for name in _LIMITS if isinstance(body.get(name), int) and body[name] > 0}
    limits = {name: max(1, count) for name, count in left.items()}
    if isinstance(least := body.get("min_tokens"), int):
        limits["min_tokens"] = max(0, least - tokens)
    # Not every engine can be asked for no output.
    return body | limits, partial(_count_as_output, tokens, is_spent=next(iter(left.values()), 1) <= 0)


def _count_as_output(tokens: int, chunk: Json, *, is_spent: bool) -> None:
    if is_spent:
        without_output(None, chunk)
    chunk.pop("timings", None)
    if usage := chunk.get("usage"):
        prompt, output = usage.get("prompt_tokens", tokens) - tokens, usage.get("completion_tokens", 0) + tokens
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        # Its count of reasoning tokens would leave out those of the first worker.
        chunk["usage"] = {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
            "prompt_tokens_details": {"cached_tokens": min(cached, prompt)},
        }

"""Giving stripped replies the frame that the template gives them when it drops their reasoning itself.

With tools declared, DeepSeek V4 frames every reply as one with reasoning, and no request can change that. So such
replies are rendered with a mark for their reasoning, and the tokens of each marked frame are then swapped.
"""

from array import array
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass

from cairn_prompt import Json
from cairn_prompt.reasoning import with_reasoning

REFRAME = "cairn_reframe"
"""The field of a chat request that asks for this. Engines ignore it, so without an adapter's help the frames stay."""
MARK = "cairn-dropped-reasoning"


@dataclass(frozen=True)
class Frame:
    """All the text between a message and the content of the reply after it."""

    marked: str
    """With `MARK` for the reply's reasoning."""
    dropped: str


def with_reframing(chat: Json, field: str, replies: list[int], frames: Sequence[Frame]) -> Json:
    swaps = [[frame.marked, frame.dropped] for frame in frames]
    return chat | {REFRAME: {"field": field, "replies": replies, "swaps": swaps}}


def without_reframing(chat: Json) -> Json:
    return {name: value for name, value in chat.items() if name != REFRAME}


def with_marks(chat: Json, field: str, replies: Collection[int]) -> Json:
    messages = enumerate(chat["messages"])
    return chat | {"messages": [with_reasoning(one, field, MARK) if at in replies else one for at, one in messages]}


async def reframed(
    chat: Json,
    render: Callable[[Json], Awaitable[Sequence[int]]],
    tokenize: Callable[[str], Awaitable[Sequence[int]]],
) -> list[int] | None:
    """The prompt's tokens, or None if the chat is to be rendered as it is. `tokenize` must add no tokens of its own."""
    if not (asked := chat.get(REFRAME)):
        return None
    left = len(asked["replies"])
    prompt = _packed(await render(with_marks(without_reframing(chat), asked["field"], set(asked["replies"]))))
    for texts in asked["swaps"]:
        marked, dropped = [_packed(await tokenize(text)) if text else b"" for text in texts]
        if len(dropped) >= len(marked):  # A worker chooses these tokens, and must not make the prompt grow.
            return None
        left -= prompt.count(marked)
        prompt = prompt.replace(marked, dropped)
        if left == 0:
            return array("I", prompt).tolist()
    # A mark is in a frame that the probe did not see, or was not rendered, or a message quotes one.
    return None


def _packed(tokens: Sequence[int]) -> bytes:
    """Bytes can be searched for a run of tokens with no loop in Python."""
    return array("I", tokens).tobytes()

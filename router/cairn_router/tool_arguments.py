"""Tool calls' arguments are JSON inside a string. The router and the engine both parse them, so limits apply again."""

from cairn_prompt import bounded_json
from cairn_prompt.bounded_json import MOST_DEPTH, MOST_ITEMS, TooDeep, TooMuch
from cairn_router.errors import ApiError


def checked_arguments(texts: list[str]) -> list[str]:
    """Of all the calls in a request, with halves of surrogate pairs replaced. They need not be valid JSON."""
    try:
        if sum(map(len, texts)) > 2 * MOST_ITEMS:
            bounded_json.check_items(map(str.encode, texts))
        return list(map(_checked, texts))
    except TooMuch as error:
        raise ApiError(413, f"The JSON in the tool calls' arguments is too large: {error}.") from error
    except TooDeep as error:
        raise ApiError(400, f"The JSON in a tool call's arguments is not valid: {error}.") from error


def _checked(text: str) -> str:
    if "\\u" in text:
        text = bounded_json.with_whole_characters(text.encode()).decode()
    if len(text) > MOST_DEPTH and text.count("[") + text.count("{") > MOST_DEPTH:
        try:
            bounded_json.decode(text.encode())
        except TooDeep:
            raise
        except ValueError:
            pass  # A model wrote it, or was cut off.
    return text

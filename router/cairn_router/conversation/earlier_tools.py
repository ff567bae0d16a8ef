"""Rendering a conversation's tools again when a request leaves them out.

Clients compact a conversation by sending it once more, with no tools, and asking for a summary. Tools come first in
a prompt, so the longest prompt of the session would be computed from its start.
"""

from contextlib import suppress

from cairn_prompt.bounded_json import memory_bytes
from cairn_prompt.fingerprint import Fingerprint
from cairn_router.conversation.editor import Prepared
from cairn_router.conversation.matching import Match, Relation
from cairn_router.conversation.turn import Turn
from cairn_router.protocol.validation import ReserveBytes
from cairn_store.connection import StoreUnavailable
from cairn_store.tool_lists import ToolLists


class EarlierTools:
    def __init__(self, tool_lists: ToolLists) -> None:
        self._tool_lists = tool_lists

    async def remember(self, turn: Turn, prepared: Prepared) -> None:
        if prepared.seen and prepared.seen.tools and turn.deployment.rules.restore and not turn.cold:
            with suppress(StoreUnavailable):
                name = _name(turn, prepared.seen)
                await self._tool_lists.keep(turn.team.name, name, prepared.request["tools"], turn.deployment.ttl_s)

    async def put_back(self, turn: Turn, match: Match, reserve: ReserveBytes) -> Turn | None:
        """The turn with its conversation's tools, and with calls forbidden. None unless they are all that it lacks."""
        previous = match.previous
        if match.relation is not Relation.SIDE_REQUEST or not turn.chain.replies or turn.body.get("tools"):
            return None
        if not (previous and previous.seen and previous.seen.tools):
            return None
        with suppress(StoreUnavailable):
            if tools := await self._tool_lists.find(turn.team.name, _name(turn, previous.seen)):
                reserve(memory_bytes(tools))
                with_tools = turn.with_fields(tools=tools, tool_choice="none")
                return with_tools if with_tools.chain.system.digest == previous.head else None
        return None


def _name(turn: Turn, seen: Fingerprint) -> str:
    return turn.chain.root.name("tools", *seen.tools)

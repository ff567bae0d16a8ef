"""The conversations that the template probe renders. Each reply's reasoning is a word that occurs nowhere else."""

import json
from dataclasses import dataclass

from cairn_prompt import Json
from cairn_prompt.reasoning import with_reasoning

QUESTION, ANSWER, ARGUMENT = "probe-question", "probe-answer", "probe-argument"
SYSTEM, TOOL_DESCRIPTION = "probe-system", "Read a file."
PLACES = ("earlier_calls", "earlier_answers", "first_step", "last_step")
TOOL = {
    "type": "function",
    "function": {
        "name": "read",
        "description": TOOL_DESCRIPTION,
        "parameters": {
            "type": "object",
            "properties": {"path": {"type": "string", "description": "The file."}},
            "required": ["path"],
        },
    },
}
ROLES_WITH_PARTS = ((), ("user", "assistant", "tool"), ("user",))
_THOUGHT = "probe-thought-"


@dataclass(frozen=True)
class ChatShape:
    """One of the ways to spell a conversation. Templates differ in which they take."""

    declares_tools: bool
    has_calls: bool
    arguments_as_text: bool
    roles_with_parts: tuple[str, ...]
    """The roles whose content is a list of parts."""

    def request(self, field: str | None) -> Json:
        def thinking(place: str, messages: list[Json]) -> list[Json]:
            if not (field and messages):
                return messages
            return [with_reasoning(messages[0], field, thought(place)), *messages[1:]]

        return self._chat(
            self._message("user", "Hello."),
            *thinking("earlier_calls", self._step("call00001")),
            *thinking("earlier_answers", [self._message("assistant", "Hello.")]),
            self._message("user", QUESTION),
            *thinking("first_step", self._step("call00002")),
            *thinking("last_step", self._step("call00003")),
        )

    def earlier_turn(self) -> Json:
        """Between two questions, replies with no reasoning: after a user's message, a reply and a tool's result."""
        question, answer = self._message("user", QUESTION), self._message("assistant", ANSWER)
        return self._chat(question, answer, answer, *self._step("call00001"), answer, question)

    def _chat(self, *messages: Json) -> Json:
        return {"messages": list(messages)} | ({"tools": [TOOL]} if self.declares_tools else {})

    def _message(self, role: str, text: str, **more: object) -> Json:
        content = [{"type": "text", "text": text}] if role in self.roles_with_parts else text
        return {"role": role, "content": content, **more}

    def _step(self, call_id: str) -> list[Json]:
        arguments = json.dumps({"path": ARGUMENT}) if self.arguments_as_text else {"path": ARGUMENT}
        call = {"id": call_id, "type": "function", "function": {"name": "read", "arguments": arguments}}
        result = self._message("tool", "Text.", tool_call_id=call_id, name="read")
        return [self._message("assistant", "", tool_calls=[call]), result] if self.has_calls else []


def thought(place: str) -> str:
    return _THOUGHT + place


def lacks_reasoning(message: Json) -> bool:
    return message["role"] == "assistant" and _THOUGHT not in str(message)


def thoughts_as_text(chat: Json) -> Json:
    """The chat, with a text part in place of each part of reasoning."""

    def plain(message: Json) -> Json:
        match message["content"]:
            case [{"type": "thinking", "thinking": text}, *rest]:
                return message | {"content": [{"type": "text", "text": text}, *rest]}
        return message

    return chat | {"messages": list(map(plain, chat["messages"]))}

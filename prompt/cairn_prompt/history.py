"""One chat request's history under a policy: whose reasoning the model sees, and the request that shows it."""

from collections import deque
from collections.abc import Collection, Mapping

from cairn_prompt import Json
from cairn_prompt.canonical import template_settings
from cairn_prompt.policy import Policy
from cairn_prompt.reasoning import split_reasoning
from cairn_prompt.system_messages import with_system_text_placed


class History:
    def __init__(self, policy: Policy, body: Json) -> None:
        self._policy, self.body = policy, body
        self._messages: list[Json] = body["messages"]
        self._given, self._tools = body.get("chat_template_kwargs") or {}, bool(body.get("tools"))
        self._keeps = policy.keeps(self._given, tools=self._tools)
        behaviour = policy.behaviour(tools=self._tools)
        self._field = behaviour.reasoning_fields[0] if behaviour and behaviour.reasoning_fields else None
        roles = [message["role"] for message in self._messages]
        self._newest_user = max((index for index, role in enumerate(roles) if role == "user"), default=-1)
        self.replies = [index for index, role in enumerate(roles[:-1]) if role == "assistant"]
        """An assistant message that ends the request is no reply: the model is to go on writing it."""

    def is_earlier(self, index: int) -> bool:
        return index < self._newest_user

    def shows(self, index: int) -> bool:
        """Whether the template would render this reply's reasoning field."""
        if not self.is_earlier(index):
            return self._keeps.current_loop
        return self._keeps.earlier_calls if self._messages[index].get("tool_calls") else self._keeps.earlier_answers

    def is_sure(self, index: int) -> bool:
        """Most templates drop earlier reasoning, so one that is not known is not counted on to keep it."""
        return bool(self._policy.template) or self._policy.rules.history == "preserve" or not self.is_earlier(index)

    def reasoning(self) -> dict[int, str]:
        """All that can reach the model, by its message's index."""
        found = {}
        for index in self.replies:
            message = self._messages[index]
            if self.shows(index):
                found[index] = split_reasoning(message)[0]
            elif not self._field and not self._strips(index):
                found[index] = split_reasoning({"content": message.get("content")})[0]
        return {index: text for index, text in found.items() if text}

    def request(self, dropped: Collection[int] = ()) -> Json:
        """What the engine gets. The replies in `dropped` lose their reasoning, whatever the policy."""
        messages = list(self._messages)
        for index in self.replies:
            messages[index] = self._spelled(messages[index], keep=index not in dropped and not self._strips(index))
        template = self._policy.template
        placed = with_system_text_placed(messages, takes_later=template is None or template.takes_later_system)
        settings = self._policy.settings(self._given, tools=self._tools)
        return self.body | {"messages": placed} | ({"chat_template_kwargs": settings} if settings else {})

    @property
    def settings(self) -> Json:
        """As if tools were declared, so that a change of tools is not taken for one of settings."""
        return template_settings(self.body | {"chat_template_kwargs": self._policy.settings(self._given, tools=True)})

    def _strips(self, index: int) -> bool:
        return self._policy.rules.history == "strip" and self.is_earlier(index)

    def _spelled(self, message: Json, *, keep: bool) -> Json:
        if keep and not self._field:
            return message
        reasoning, bare = split_reasoning(message)
        return bare | {self._field: reasoning} if keep and reasoning and self._field else bare


def over_budget(tokens: Mapping[int, int], most: int) -> set[int]:
    """Of earlier replies and their reasoning's tokens, in order, those to drop.

    Each time the budget is passed, the oldest go until half of it is free. A longer history takes the same steps, so
    the prompt changes far back only once in each half.
    """
    kept: deque[int] = deque()
    total = 0
    for index, count in tokens.items():
        kept.append(index)
        total += count
        if total > most:
            while total > most / 2:
                total -= tokens[kept.popleft()]
    return tokens.keys() - kept

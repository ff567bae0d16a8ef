"""One chat request's history under a policy: whose reasoning the model sees, and the request that shows it."""

from collections import deque
from collections.abc import Collection, Mapping

from cairn_prompt import Json
from cairn_prompt.canonical import template_settings
from cairn_prompt.policy import Policy
from cairn_prompt.reasoning import (
    BLANK,
    FIELDS,
    mentions_closing_tag,
    split_reasoning,
    with_reasoning,
    without_thinking_parts,
)
from cairn_prompt.reframing import with_reframing, without_reframing
from cairn_prompt.system_messages import newest_user, with_system_text_placed


class History:
    def __init__(self, policy: Policy, body: Json) -> None:
        body = policy.with_thinking_switch(body)
        policy = policy.under(body)
        self.policy, self.body = policy, body
        self._messages: list[Json] = body["messages"]
        self._given, self._tools = body.get("chat_template_kwargs") or {}, bool(body.get("tools"))
        self._keeps = policy.keeps(self._given, tools=self._tools)
        behaviour = policy.behaviour(tools=self._tools)
        self._field = behaviour.reasoning_fields[0] if behaviour and behaviour.reasoning_fields else None
        self.inline_only = bool(behaviour) and not self._field
        """The template is known to read no reasoning field."""
        self.reasoning_field = self._field or FIELDS[0]
        self._drops_for_template = bool(behaviour and behaviour.holds_loop)
        self._takes_later = policy.template is None or policy.template.takes_later_system
        self._newest_user = newest_user(self._messages, takes_later=self._takes_later)
        self.replies = [index for index, message in enumerate(self._messages[:-1]) if message["role"] == "assistant"]
        """An assistant message that ends the request is no reply: the model is to go on writing it."""

    def set_restored(self, messages: list[Json]) -> None:
        """Replaces the messages with their restored forms."""
        self.body, self._messages = self.body | {"messages": messages}, messages

    def is_earlier(self, index: int) -> bool:
        return index < self._newest_user

    def shows(self, index: int) -> bool:
        """Whether the template would render this reply's reasoning field."""
        if not self.is_earlier(index):
            # Whatever the default: a client can turn thinking on, and the current loop must then be there.
            return not self.inline_only
        return self._keeps.earlier_calls if self._messages[index].get("tool_calls") else self._keeps.earlier_answers

    def is_sure(self, index: int) -> bool:
        """Most templates drop earlier reasoning, so one that is not known is not counted on to keep it."""
        return bool(self.policy.template) or self.policy.rules.history == "preserve" or not self.is_earlier(index)

    def reasoning(self) -> dict[int, str]:
        """All the reasoning that can reach the model, by its message's index."""
        found = {}
        for index in self.replies:
            message = self._messages[index]
            if self.shows(index):
                found[index] = split_reasoning(message)[0]
            elif not self._field and not self._strips(index):
                found[index] = split_reasoning({"content": self._spelled(message, keep=True).get("content")})[0]
        return {index: text for index, text in found.items() if text}

    def request(self, dropped: Collection[int] = ()) -> Json:
        """The request that the engine gets. The replies in `dropped` lose their reasoning, whatever the policy."""
        messages = list(self._messages)
        stripped = {index for index in self.replies if index in dropped or self._strips(index)}
        for index in self.replies:
            messages[index] = self._spelled(messages[index], keep=index not in stripped)
        placed = with_system_text_placed(messages, takes_later=self._takes_later)
        has_calls = any(message.get("tool_calls") for message in messages)
        settings = self.policy.settings(self._given, tools=self._tools, has_calls=has_calls)
        request = without_reframing(self.body) | {"messages": placed}
        request |= {"chat_template_kwargs": settings} if settings else {}
        if not (stripped and self._field and (frames := self.policy.frames(settings, tools=self._tools))):
            return request
        # Placing system text moves replies, but merges none.
        moved = (index for index, message in enumerate(placed) if message["role"] == "assistant")
        replies = [now for before, now in zip(self.replies, moved, strict=False) if before in stripped]
        return with_reframing(request, self._field, replies, frames)

    @property
    def settings(self) -> Json:
        """The settings as if tools were declared, so that a change of tools is not taken for one of settings."""
        return template_settings(self.body | {"chat_template_kwargs": self.policy.settings(self._given, tools=True)})

    def _strips(self, index: int) -> bool:
        drops = self.policy.rules.history == "strip" or (self._drops_for_template and not self.shows(index))
        return drops and self.is_earlier(index)

    def _spelled(self, message: Json, *, keep: bool) -> Json:
        if keep and not self._field:
            return without_thinking_parts(message) if self.inline_only else message
        reasoning, bare = split_reasoning(message)
        if self._field and keep and reasoning:
            return with_reasoning(bare, self._field, reasoning)
        template = self.policy.template
        if template and template.splits_answers and self._field and mentions_closing_tag(message):
            return bare | {self._field: BLANK}
        return bare | dict([template.blank_field]) if template and template.blank_field else bare


def over_budget(tokens: Mapping[int, int], budget: int) -> set[int]:
    """Which earlier replies lose their reasoning, given each one's tokens of reasoning, in order.

    Each time the budget is passed, the oldest go until half of it is free. A longer history takes the same steps, so
    the prompt changes far back only once in each half.
    """
    kept: deque[int] = deque()
    total = 0
    for index, count in tokens.items():
        kept.append(index)
        total += count
        if total > budget:
            while total > budget / 2:
                total -= tokens[kept.popleft()]
    return tokens.keys() - kept

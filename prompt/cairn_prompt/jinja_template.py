"""A chat template in Jinja, rendered as Hugging Face's libraries render one. Templates are untrusted code."""

import json
import re
import time
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, meta, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from cairn_prompt import Json
from cairn_prompt.probe import Refused, Template, probe_template
from cairn_prompt.reasoning import FIELDS

_LIKE_A_FIELD = re.compile(r"[a-z_]*(reason|think|thought)[a-z_]*")
_GIVEN = {"add_generation_prompt": True, "bos_token": "<s>", "eos_token": "</s>"}


class _Generation(Extension):
    """`{% generation %}` marks the assistant's tokens for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012  # as Jinja declares it

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class JinjaTemplate:
    def __init__(self, source: str) -> None:
        extensions = [_Generation, "jinja2.ext.loopcontrols"]
        environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _raise, "strftime_now": time.strftime}
        try:
            self._tree = environment.parse(source)
            self._template = environment.from_string(source)
        except TemplateSyntaxError as error:
            raise Refused(f"line {error.lineno}: {error.message}") from error

    async def render(self, chat: Json) -> str:
        given = {"messages": chat["messages"], "tools": chat.get("tools")}
        try:
            return self._template.render(_GIVEN | chat.get("chat_template_kwargs", {}) | given)
        except Exception as error:  # A template can raise whatever Python can.
            raise Refused(str(error)) from error

    @property
    def variables(self) -> set[str]:
        """New releases bring new switches, so the candidates come from the template itself."""
        return meta.find_undeclared_variables(self._tree) - {*_GIVEN, "messages", "tools"}

    async def probe(self, settings: Json | None = None) -> Template:
        words = [node.attr for node in self._tree.find_all(nodes.Getattr)]
        words += [node.value for node in self._tree.find_all(nodes.Const) if isinstance(node.value, str)]
        fields = dict.fromkeys([*FIELDS, *sorted(filter(_LIKE_A_FIELD.fullmatch, words))])
        return await probe_template(self.render, fields, self.variables, settings or {})


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)

"""A chat template in Jinja, rendered as Hugging Face's libraries render one. Templates are untrusted code."""

import json
import re
import time
from copy import deepcopy
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2 import TemplateError, TemplateSyntaxError, meta, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment
from jinja2.visitor import NodeTransformer

from cairn_prompt import Json
from cairn_prompt.probe import EFFORT, Refused, Template, probe_template
from cairn_prompt.reasoning import FIELDS

_LIKE_A_FIELD = re.compile(r"[a-z_]*(reason|think|thought)[a-z_]*")
_MAX_CHOICES, _MAX_NAMES = 10_000, 500
_GIVEN = {"add_generation_prompt": True, "bos_token": "<s>", "eos_token": "</s>"}


class _Generation(Extension):
    """`{% generation %}` marks the assistant's tokens for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012  # as Jinja declares it

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Blank(jinja2.Undefined):
    """llama.cpp adds a variable that is not set to a text as if it were empty, and some templates count on that."""

    def __add__(self, other: object) -> Any:
        return other if isinstance(other, str) else super().__add__(other)

    __radd__ = __add__


class _WithoutConstants(NodeTransformer):
    """Jinja computes what it can from constants, such as `7 ** 10000000`, even when it only looks for variables."""

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        is_constant = isinstance(node, nodes.Literal) and not any(node.iter_child_nodes())
        return nodes.Name("messages", "load", lineno=node.lineno) if is_constant else self.generic_visit(node)


class JinjaTemplate:
    """None of its expressions is evaluated before the first render."""

    def __init__(self, source: str) -> None:
        extensions = [_Generation, "jinja2.ext.loopcontrols"]
        # llama.cpp lets a template append to a list, and some vendors' templates do.
        environment = SandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=extensions, undefined=_Blank
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _raise, "strftime_now": time.strftime}
        self._environment, self._source = environment, source
        try:
            tree = environment.parse(source)
            self.choices = _choices(tree)
            """The texts that each name is compared with, as in `mode == "thinking"`."""
            if len({name.name for name in tree.find_all(nodes.Name)}) > _MAX_NAMES:
                raise ValueError(f"it has over {_MAX_NAMES} names")  # The tracker copies them all at each branch.
            tracker = meta.TrackingCodeGenerator(environment)
            tracker.optimizer = None  # It takes time with the cube of an expression's depth.
            tracker.visit(_WithoutConstants().visit(tree))
        except (TemplateSyntaxError, RecursionError, ValueError) as error:
            raise _refusal(error) from error
        self.variables = tracker.undeclared_identifiers - {*_GIVEN, "messages", "tools"}
        """New releases bring new switches, so the candidates come from the template itself."""

    @cached_property
    def _compiled(self) -> jinja2.Template:
        return self._environment.from_string(self._source)

    async def render(self, chat: Json) -> str:
        given = deepcopy({"messages": chat["messages"], "tools": chat.get("tools")})
        settings = ({EFFORT: chat[EFFORT]} if EFFORT in chat else {}) | deepcopy(chat.get("chat_template_kwargs", {}))
        try:
            return self._compiled.render(_GIVEN | settings | given)
        except Exception as error:  # A template can raise whatever Python can.
            raise _refusal(error) from error

    async def probe(self, settings: Json | None = None) -> Template:
        tree = self._environment.parse(self._source)
        words = [node.attr for node in tree.find_all(nodes.Getattr)]
        words += [node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)]
        fields = dict.fromkeys([*FIELDS, *sorted(filter(_LIKE_A_FIELD.fullmatch, words))])
        return await probe_template(self.render, fields, self.variables, settings or {}, self.choices)


def _choices(tree: nodes.Template) -> dict[str, set[str]]:
    found: dict[str, set[str]] = {}
    room = _MAX_CHOICES
    for comparison in tree.find_all(nodes.Compare):
        texts = {node.value for node in comparison.find_all(nodes.Const) if isinstance(node.value, str)}
        for name in comparison.find_all(nodes.Name):
            if (room := room - len(texts)) < 0:
                raise ValueError(f"it compares names with over {_MAX_CHOICES:,} texts")
            found.setdefault(name.name, set()).update(texts)
    return found


def _refusal(error: Exception) -> Refused:
    return Refused(f"line {error.lineno}: {error.message}" if isinstance(error, TemplateSyntaxError) else str(error))


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)

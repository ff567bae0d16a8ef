"""The Responses API's tools, as the plain functions that chat templates know."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, NamedTuple

from msgspec import Meta, Struct

from cairn_prompt import Json
from cairn_router.protocol.chat_request import CUSTOM_INPUT
from cairn_router.protocol.dialects.chat_form import described, function_tool, paragraphs
from cairn_router.protocol.errors import ApiError

_CUSTOM_PARAMETERS = {"type": "object", "properties": {CUSTOM_INPUT: {"type": "string"}}, "required": [CUSTOM_INPUT]}


class Function(Struct, tag="function"):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    output_schema: dict[str, Any] | None = None
    strict: bool | None = None


class _Grammar(Struct):
    syntax: str = ""
    definition: str = ""


class Custom(Struct, tag="custom"):
    name: str
    description: str | None = None
    format: _Grammar | None = None


class Namespace(Struct, tag="namespace"):
    name: Annotated[str, Meta(max_length=256)]
    """Bounded, because each of its tools gets a copy."""
    tools: list[Function | Custom]
    description: str | None = None


Tool = Function | Custom | Namespace
MAX_MEMBERS = 10_000


class Declared(NamedTuple):
    """A tool as its client knows it."""

    name: str
    namespace: str | None = None
    custom: bool = False


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def flattened(tools: Sequence[Tool], added: Sequence[Tool]) -> tuple[list[Json], dict[str, Declared]]:
    """The functions, and what each one's name stands for. One that the history adds may take another's place."""
    if sum(len(tool.tools) for tool in (*tools, *added) if isinstance(tool, Namespace)) > MAX_MEMBERS:
        raise ApiError(400, f"The request's namespaces have over {MAX_MEMBERS:,} tools in all.")
    functions, declared = _flattened(tools)
    for tool in added:
        more_functions, more_declared = _flattened([tool])
        functions |= more_functions
        declared |= more_declared
    return list(functions.values()), declared


def _flattened(tools: Sequence[Tool]) -> tuple[dict[str, Json], dict[str, Declared]]:
    functions, declared = {}, {}
    for namespace, preface, tool in _members(tools):
        name = flat_name(namespace, tool.name)
        if name in declared:
            raise ApiError(400, f"The request is not valid: two tools have the name `{name[:200]}`.")
        declared[name] = Declared(tool.name, namespace, isinstance(tool, Custom))
        description = paragraphs(preface, tool.description, _form(tool))
        schema = (_CUSTOM_PARAMETERS, None) if isinstance(tool, Custom) else (tool.parameters, tool.strict)
        functions[name] = function_tool(name, description, *schema)
    return functions, declared


def _members(tools: Sequence[Tool]) -> Iterator[tuple[str | None, str | None, Function | Custom]]:
    """A namespace's description can be long, so only its first tool carries it."""
    for tool in tools:
        if isinstance(tool, Namespace):
            yield from ((tool.name, None if n else tool.description, one) for n, one in enumerate(tool.tools))
        else:
            yield None, None, tool


def _form(tool: Function | Custom) -> str | None:
    if isinstance(tool, Function):
        return described("The schema of its output", tool.output_schema)
    if tool.format and tool.format.definition:
        return f"`{CUSTOM_INPUT}` must follow this {tool.format.syntax} grammar:\n{tool.format.definition}"
    return None

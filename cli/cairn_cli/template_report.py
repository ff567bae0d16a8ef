"""`cairn template inspect`: what a template does with reasoning, and what that costs."""

import asyncio
import dataclasses
import json

import click

from cairn_cli.template_source import read_template
from cairn_prompt import Json
from cairn_prompt.jinja_template import JinjaTemplate
from cairn_prompt.probe import Behaviour, Keeps, Refused, Switch
from cairn_worker.weights.sources import SourceError

_DROPPING = (
    "The context stays short, but each user message changes the prompt far back, which prefill ahead makes up for."
)
_KEEPING = "The prompt only ever grows, but old reasoning fills the context, and clients have to send it back."


def inspect_template(source: str, *, as_json: bool) -> str:
    try:
        template = JinjaTemplate(read_template(source))
        with_tools, without = (asyncio.run(template.behaviour(tools=tools)) for tools in (True, False))
    except OSError as error:
        raise click.ClickException(f"Cannot inspect {source}: {error.strerror or error}") from error
    except SourceError as error:
        raise click.ClickException(f"Cannot inspect {source}: {error}") from error
    except Refused as error:
        raise click.ClickException(f"{source} is not a chat template that can be rendered: {error}") from error
    if as_json:
        return json.dumps(_as_json(with_tools) | {"without_tools": _as_json(without)}, indent=2)
    if with_tools == without:
        return _as_text(with_tools)
    return f"With tools declared:\n\n{_as_text(with_tools)}\n\nWithout tools:\n\n{_as_text(without)}"


def _as_json(behaviour: Behaviour) -> Json:
    switches = [{"name": switch.name, "preserve": switch.preserve} for switch in behaviour.switches]
    return dataclasses.asdict(behaviour) | {"switches": switches}


def _as_text(behaviour: Behaviour) -> str:
    if not behaviour.reasoning_fields:
        return (
            "The template renders no reasoning field, so reasoning that a client sends in one never reaches the model."
        )
    keeps = behaviour.keeps
    lines = [
        f"The template reads reasoning from {' or '.join(behaviour.reasoning_fields)}. By default, that of",
        f"  the current tool loop   is {_fate(keeps.current_loop)}",
        f"  earlier tool calls      is {_fate(keeps.earlier_calls)}",
        f"  earlier answers         is {_fate(keeps.earlier_answers)}",
        _KEEPING if keeps.earlier else _DROPPING,
        "",
    ]
    advice = [_advice(switch, keeps) for switch in behaviour.switches]
    return "\n".join(lines + (advice or ["No switch changes what it does with earlier reasoning."]))


def _advice(switch: Switch, default: Keeps) -> str:
    if switch.keeps.earlier <= default.earlier:
        return f"To drop earlier reasoning, send {_setting(switch.name, not switch.preserve)}.\n{_DROPPING}"
    if switch.keeps.earlier_calls and switch.keeps.earlier_answers:
        return f"To keep earlier reasoning, send {_setting(switch.name, switch.preserve)}.\n{_KEEPING}"
    kept = "tool calls" if switch.keeps.earlier_calls else "answers"
    return f"To keep that of earlier {kept}, and no other, send {_setting(switch.name, switch.preserve)}."


def _setting(name: str, value: bool) -> str:
    return f'"chat_template_kwargs": {json.dumps({name: value})}'


def _fate(kept: bool) -> str:
    return "kept" if kept else "dropped"

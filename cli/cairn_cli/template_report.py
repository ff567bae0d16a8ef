"""`cairn template inspect`: what a template does with reasoning, and what that costs."""

import asyncio
import dataclasses
import json

import click

from cairn_cli.template_source import read_template
from cairn_prompt import Json
from cairn_prompt.jinja_template import JinjaTemplate
from cairn_prompt.probe import Behaviour, Refused
from cairn_worker.weights.sources import SourceError

_DROPPING = (
    "The context stays short, but each user message changes the prompt far back, which prefill ahead makes up for."
)
_KEEPING = "The prompt only ever grows, but old reasoning fills the context, unless reasoning.maxHistoryTokens caps it."


def inspect_template(source: str, *, as_json: bool) -> str:
    try:
        template = asyncio.run(JinjaTemplate(read_template(source)).probe())
    except OSError as error:
        raise click.ClickException(f"Cannot inspect {source}: {error.strerror or error}") from error
    except SourceError as error:
        raise click.ClickException(f"Cannot inspect {source}: {error}") from error
    except Refused as error:
        raise click.ClickException(f"{source} is not a chat template that can be rendered: {error}") from error
    with_tools, without = template.with_tools, template.without_tools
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
            "The template renders no reasoning field, so what a client sends in one never reaches the model.\n"
            "Leave reasoning.history at auto, or choose strip to remove earlier inline <think> blocks too."
        )
    keeps = behaviour.keeps
    loop = "cut short, but the router keeps it whole" if behaviour.holds_loop else "dropped"
    lines = [
        f"The template reads reasoning from {' or '.join(behaviour.reasoning_fields)}. By default, that of",
        f"  the current tool loop   is {'kept' if keeps.current_loop else loop}",
        f"  earlier tool calls      is {_fate(keeps.earlier_calls)}",
        f"  earlier answers         is {_fate(keeps.earlier_answers)}",
        _KEEPING if keeps.earlier else _DROPPING,
        "",
    ]
    return "\n".join(lines + _advice(behaviour))


def _advice(behaviour: Behaviour) -> list[str]:
    default = behaviour.keeps
    best = max([default, *(switch.keeps for switch in behaviour.switches)], key=lambda keeps: keeps.earlier)
    if not best.earlier:
        return ["No switch keeps earlier reasoning, so leave reasoning.history at auto: preserve is refused."]
    switches = " and ".join(f"{switch.name}: {json.dumps(switch.preserve)}" for switch in behaviour.switches)
    how = f"With {switches} it keeps the most. " if switches else "No switch changes that. "
    if best.earlier <= default.earlier:
        return [f"{how}To drop earlier reasoning, set reasoning.history: strip.", _DROPPING]
    kept = "that of earlier tool calls, and no other" if best.earlier_calls else "that of earlier answers, and no other"
    return [
        f"{how}To keep {'earlier reasoning' if best.earlier == 2 else kept}, set reasoning.history: preserve.",
        _KEEPING,
    ]


def _fate(kept: bool) -> str:
    return "kept" if kept else "dropped"

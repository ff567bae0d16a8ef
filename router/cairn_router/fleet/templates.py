"""Learning what each revision's chat template does, through its engine's own renderer."""

import asyncio
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from weakref import WeakValueDictionary

import msgspec

from cairn_engines.adapter import Renderer
from cairn_engines.client import ServerError
from cairn_prompt import Json
from cairn_prompt.jinja_template import JinjaTemplate
from cairn_prompt.policy import Policy
from cairn_prompt.probe import PROBE_VERSION, Behaviour, Refused, Template, probe_template
from cairn_prompt.reasoning import FIELDS
from cairn_store.catalog import Deployment, WorkerEntry
from cairn_store.connection import Connection, StoreUnavailable
from cairn_store.templates import MAX_BYTES, ProbeResult, publish_template, read_template, template_key

log = logging.getLogger(__name__)

# Candidates beside the template's own variables, for an engine that renders in code or has a switch of its own.
_KNOWN_SWITCHES = {
    "preserve_thinking",
    "clear_thinking",
    "truncate_history_thinking",
    "preserve_reasoning",
    "drop_thinking",
}
_KNOWN_MODES = {"enable_thinking", "thinking"}
_PROBE_TIMEOUT_S = 60
_PUBLISH_S = 5
_MAX_TEMPLATE_CHARACTERS, _MAX_RENDERED_CHARACTERS = 100_000, 16 * 2**20
# What the probe keeps of a call beside its answer. It also bounds the number of calls.
_CHARACTERS_PER_CALL = 4000
# Parsing can take a second, and a worker chooses the text, so it is kept off the event loop.
_PARSER = ThreadPoolExecutor(1)
# Namespaces take turns at it.
_TURNS: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()


@dataclass(eq=False)
class TemplateProbe:
    probed: ProbeResult | None = None
    published_at: float = -_PUBLISH_S
    probing: asyncio.Lock = field(default_factory=asyncio.Lock)


class Templates:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._probes: WeakValueDictionary[str, TemplateProbe] = WeakValueDictionary()

    async def learn(self, deployment: Deployment, entry: WorkerEntry, renderer: Renderer | None) -> TemplateProbe:
        """A revision is probed once, for as long as the result is held. Call it again to keep that in Redis."""
        key = template_key(deployment, entry.revision or entry.name)
        probe = self._probes.setdefault(key, TemplateProbe())
        async with probe.probing:
            # A server that Cairn did not start has no revision, and may come back with another template.
            if probe.probed is None and entry.revision:
                with suppress(StoreUnavailable):
                    known = await read_template(self._connection, key)
                    if known and known.template and known.template.probe_version >= PROBE_VERSION:
                        probe.probed = known
            if probe.probed is None:
                async with asyncio.timeout(_PROBE_TIMEOUT_S):
                    template = await _probe(renderer, deployment.rules.template_kwargs, entry) if renderer else None
                probe.probed = ProbeResult(template)
                log.info("%s: %s", deployment.model, Policy(deployment.rules, template).summary)
        if time.monotonic() > probe.published_at + _PUBLISH_S:
            with suppress(StoreUnavailable):
                await publish_template(self._connection, key, probe.probed)
                probe.published_at = time.monotonic()
        return probe


class _Oversized(Exception):
    """A worker chooses what a probe reads, and the probe keeps all of it."""


async def _probe(renderer: Renderer, settings: Json, entry: WorkerEntry) -> Template | None:
    room = _MAX_RENDERED_CHARACTERS

    async def render(chat: Json) -> str:
        nonlocal room
        if (room := room - _CHARACTERS_PER_CALL) < 0:
            raise _Oversized("it renders too much")
        try:
            prompt = await renderer.apply_template(chat)
            room -= len(prompt)
            return prompt
        except ServerError as error:
            if error.status != 400:
                raise
            raise Refused(error.message) from error

    source = await _parsed(await renderer.template_text(), entry)
    variables = _KNOWN_SWITCHES.union(_KNOWN_MODES, source.variables if source else ())
    try:
        found = await probe_template(render, FIELDS, variables, settings, source.choices if source else None)
        if len(msgspec.json.encode(found)) > MAX_BYTES:
            raise _Oversized("its switches have too many names, or too long ones")
    except (Refused, _Oversized) as error:
        log.warning("the chat template of %s cannot be probed: %s", entry.name, error)
        return None
    # Only the user's own servers override a vendor's defaults, so a cluster's routers never run a team's template.
    if source and not entry.revision:
        with suppress(Refused):
            return _with_defaults(found, await source.probe(settings))
    return found


async def _parsed(text: str, entry: WorkerEntry) -> JinjaTemplate | None:
    try:
        if len(text) > _MAX_TEMPLATE_CHARACTERS:
            raise Refused(f"it has over {_MAX_TEMPLATE_CHARACTERS:,} characters")
        async with _TURNS.setdefault(entry.name.partition("/")[0], asyncio.Lock()):
            return await asyncio.get_running_loop().run_in_executor(_PARSER, JinjaTemplate, text)
    except Refused as error:
        log.warning("only well-known switches are tried on the chat template of %s: %s", entry.name, error)
        return None


def _with_defaults(found: Template, vendors: Template) -> Template:
    with_tools = _as_vendor_keeps(found.with_tools, vendors.with_tools)
    without = _as_vendor_keeps(found.without_tools, vendors.without_tools)
    plain = found.without_calls and _as_vendor_keeps(
        found.without_calls, vendors.without_calls or vendors.without_tools
    )
    return replace(found, with_tools=with_tools, without_tools=without, without_calls=plain)


def _as_vendor_keeps(found: Behaviour, vendors: Behaviour) -> Behaviour:
    """An engine may also have thinking on where the vendor has it off, so like is compared with like."""
    thinking = vendors.thinking_on.behaviour if vendors.thinking_on else vendors
    modes = [
        replace(mode, behaviour=_as_vendor_keeps(mode.behaviour, vendors.under({mode.name: mode.value})))
        for mode in found.modes
    ]
    keeps = thinking.keeps if found.switches and thinking.switches else found.keeps
    return replace(found, keeps=keeps, modes=tuple(modes))

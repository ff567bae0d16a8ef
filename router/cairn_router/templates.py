"""Learning what each revision's chat template does, through its engine's own renderer."""

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from weakref import WeakValueDictionary

from cairn_prompt import Json
from cairn_prompt.jinja_template import JinjaTemplate
from cairn_prompt.policy import Policy
from cairn_prompt.probe import Refused, Template, probe_template
from cairn_prompt.reasoning import FIELDS
from cairn_router.engines.engine import Renderer
from cairn_store.catalog import Deployment, WorkerEntry
from cairn_store.connection import Connection, StoreUnavailable
from cairn_store.templates import Probed, publish_template, read_template, template_key
from cairn_worker.client import ServerError

log = logging.getLogger(__name__)

# Candidates beside the template's own variables, for an engine that renders in code or has a switch of its own.
_KNOWN_SWITCHES = {"preserve_thinking", "clear_thinking", "truncate_history_thinking", "preserve_reasoning"}
_PROBE_TIMEOUT_S = 60
_PUBLISH_S = 5


@dataclass(eq=False)
class Finding:
    probed: Probed | None = None
    published_at: float = -_PUBLISH_S
    probing: asyncio.Lock = field(default_factory=asyncio.Lock)


class Templates:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._findings: WeakValueDictionary[str, Finding] = WeakValueDictionary()

    async def learn(self, deployment: Deployment, entry: WorkerEntry, renderer: Renderer | None) -> Finding:
        """A revision is probed once, for as long as the result is held. Call it again to keep that in Redis."""
        key = template_key(deployment, entry.revision or entry.name)
        finding = self._findings.setdefault(key, Finding())
        async with finding.probing:
            # A server that Cairn did not start has no revision, and may come back with another template.
            if finding.probed is None and entry.revision:
                with suppress(StoreUnavailable):
                    finding.probed = await read_template(self._connection, key)
            if finding.probed is None:
                async with asyncio.timeout(_PROBE_TIMEOUT_S):
                    template = await _probe(renderer, deployment.rules.template_kwargs, entry) if renderer else None
                finding.probed = Probed(template)
                log.info("%s: %s", deployment.model, Policy(deployment.rules, template).summary)
        if time.monotonic() > finding.published_at + _PUBLISH_S:
            with suppress(StoreUnavailable):
                await publish_template(self._connection, key, finding.probed)
                finding.published_at = time.monotonic()
        return finding


async def _probe(renderer: Renderer, settings: Json, entry: WorkerEntry) -> Template | None:
    async def render(chat: Json) -> str:
        try:
            return await renderer.apply_template(chat)
        except ServerError as error:
            if error.status != 400:
                raise
            raise Refused(error.message) from error

    source = None
    with suppress(Refused):
        source = JinjaTemplate(await renderer.template_text())
    try:
        found = await probe_template(
            render, FIELDS, _KNOWN_SWITCHES.union(source.variables if source else ()), settings
        )
    except Refused as error:
        log.warning("the chat template of %s cannot be probed: %s", entry.name, error)
        return None
    # Only the user's own servers override a vendor's defaults, so a cluster's routers never run a team's template.
    if source and not entry.revision:
        with suppress(Refused):
            return _with_defaults(found, await source.probe(settings))
    return found


def _with_defaults(found: Template, vendors: Template) -> Template:
    pairs = (found.with_tools, vendors.with_tools), (found.without_tools, vendors.without_tools)
    with_tools, without = (
        replace(one, keeps=other.keeps) if one.switches and other.switches else one for one, other in pairs
    )
    return replace(found, with_tools=with_tools, without_tools=without)

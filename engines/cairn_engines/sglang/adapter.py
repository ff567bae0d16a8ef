"""The adapter. A prompt is rendered once, and its tokens go to the server, or to both servers of a pair."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext

from msgspec.structs import replace

from cairn_engines import sse
from cairn_engines.adapter import EngineReply, EngineRequest, OnProgress, streamed
from cairn_engines.client import MAX_BODY_BYTES, ServerError, generating
from cairn_engines.exact_turns import ExactTurns, as_sampled
from cairn_engines.interface import Target
from cairn_engines.no_output import allowing_no_output
from cairn_engines.sglang.choices import each_choice, merged
from cairn_engines.sglang.continuation import Continuation
from cairn_engines.sglang.pair import Pair, prefill, together
from cairn_engines.sglang.prompt import Call, check_streamable, fitted, is_exact, prompts_of, token_ids
from cairn_engines.sglang.server import SglangServer
from cairn_engines.sglang.state import SUPPORTED, Settings
from cairn_engines.sglang.stream import SampledIds
from cairn_engines.tokens import Tokens
from cairn_engines.tool_choice import without_allowed_tools
from cairn_engines.wire import COMPLETIONS_PATH, Plan, PrefillResult, Status
from cairn_prompt import Json
from cairn_prompt.canonical import digest
from cairn_prompt.prefixes import Prefix, starting
from cairn_prompt.stable_prefix import next_requests
from cairn_store.token_records import TokenRecord


class SglangAdapter:
    shares_state = False

    def __init__(self, target: Target) -> None:
        self._turns, self._peers = ExactTurns(target.redis), target.peers
        self._server = self.renderer = SglangServer(target)

    async def status(self) -> Status:
        server = self._server
        await server.refresh()
        load = server.load
        return Status(
            model=server.model.id,
            boot=server.boot,
            match_unit=server.match_unit,
            keeps_replies=server.retention.keeps_replies,
            running=load.num_running_reqs,
            waiting=load.num_waiting_reqs,
            free_tokens=max(0, load.max_total_num_tokens - load.num_used_tokens),
            cache_tokens=None if server.settings.disaggregation_mode == "decode" else load.kept_tokens(server.settings),
            written_tokens=load.total_prefill_uncached_tokens,
            used_share=load.used_share if server.settings.disaggregation_mode == "decode" else 0,
            note=" ".join(filter(None, [SUPPORTED.note(server.settings.version), server.retention.note])),
        )

    @allowing_no_output
    @asynccontextmanager
    async def decode(self, request: EngineRequest) -> AsyncIterator[EngineReply]:
        server, body = self._server, without_allowed_tools(request.body) | _salt(request.plan)
        for name in ("prompt", "stop_token_ids"):
            if ids := token_ids(name, body.get(name)):
                await server.check_vocabulary(name, ids)
        check_streamable(body)
        partner = self._partner(request)
        limits = server.settings.within(partner.settings) if partner else server.settings
        if "messages" not in body or not is_exact(body):
            calls = await self._as_given(request.path, body, limits)
            await request.on_count(sum(len(call.tokens) for call in calls))
            async with self._send(request, calls, body) as reply:
                yield reply
            return

        rendered, (record, job, _) = await asyncio.gather(
            server.render_chat(body), self._turns.read(request.plan.parent)
        )
        tokens, splices = await as_sampled(rendered, record, server.spell, limits.max_req_input_len)
        del record  # It has a whole reply's tokens, which no budget counts.
        sampled = SampledIds(body)
        if going_on := request.begun and await Continuation.of(server, body, rendered, request.begun):
            body, tokens = going_on.body, Tokens.of([*tokens.ids, *going_on.start])
        body = streamed(fitted(body, len(tokens), limits)) | sampled.asking | {"input_ids": tokens.json}
        await request.on_count(len(tokens))
        if job.running and starting(tokens.ids, [job.running]):
            await self._turns.join(request.plan.parent, job)
        async with self._send(request, [Call(request.path, body, tokens)], body) as reply:
            events = sampled.taken_from(reply.events or sse.Events(reply.response))
            reply = replace(reply, events=events, prompt_tokens=len(tokens))
            yield replace(reply, events=going_on.events(events), amend=going_on.amend) if going_on else reply
        start = going_on.start if going_on else []
        reply_tokens = [*start, *sampled.ids] if sampled.ids and (body.get("n") or 1) == 1 else None
        await self._turns.record(request, TokenRecord(splices=splices), rendered, reply_tokens)

    async def prefill_ahead(self, request: EngineRequest, on_progress: OnProgress) -> PrefillResult:
        server, body = self._server, request.body
        if not is_exact(body):
            return PrefillResult()
        one, other = next_requests(body, after_loop=request.after_loop)
        rendered, known = await server.render_chat(one), await self._turns.read(request.plan.conversation)
        stable = min(rendered.shared_with(await server.render_chat(other)), len(rendered) - 1)
        tokens, _ = await as_sampled(rendered, known.record, server.spell, server.settings.max_req_input_len)
        # With speculative decoding, it caches a prompt less its last token. So one more is sent than it is to keep.
        count = (stable - 1 + len(tokens) - len(rendered)) // server.match_unit * server.match_unit
        if not 0 < count < server.settings.max_req_input_len - 1:
            return PrefillResult()
        priming = {"model": body["model"], "prompt": tokens.first(count + 1).json, "max_tokens": 1} | _salt(
            request.plan
        )
        # The next turn does not start with a prefix for after the loop, so it has nothing to join.
        async with nullcontext() if request.after_loop else self._turns.running(request, Prefix.of(tokens.ids[:count])):
            if not await on_progress(min(count, request.held_tokens)):
                return PrefillResult()
            report = await prefill(server, COMPLETIONS_PATH, priming)
        return PrefillResult(count, max(0, count - report.cached_tokens))

    def _partner(self, request: EngineRequest) -> SglangServer | None:
        peer = self._peers.get(request.plan.decode_url or "")
        return peer._server if isinstance(peer, SglangAdapter) else None

    async def _as_given(self, path: str, body: Json, limits: Settings) -> list[Call]:
        """A call for each prompt of a request that is no plain chat."""
        server = self._server
        if "messages" in body:
            tokens = await server.render_chat(body)
            return [Call(path, fitted(body, len(tokens), limits), tokens)]
        each, room = list[Tokens](), MAX_BODY_BYTES
        for prompt in prompts_of(body):
            each.append(await server.render_text(prompt) if isinstance(prompt, str) else Tokens.of(prompt))
            if (room := room - len(each[-1].json)) < 0:
                raise ServerError(400, f"The prompts' token ids take over {MAX_BODY_BYTES // 2**20} MiB. Split them.")
        body = fitted(body, max(map(len, each)), limits)
        return [Call(path, body | {"prompt": tokens.json}, tokens) for tokens in each]

    @asynccontextmanager
    async def _send(self, request: EngineRequest, calls: Sequence[Call], given: Json) -> AsyncIterator[EngineReply]:
        server = self._server
        await server.names.confirm(given["model"])
        server.watchdog.asked()
        async with AsyncExitStack() as stack:
            if server.settings.disaggregation_mode != "null":
                yield await self._through_pair(request, calls, stack)
                return
            # A single server takes all the prompts in one request.
            body = calls[0].body | ({"prompt": given["prompt"]} if "prompt" in given else {}) | server.placement
            with generating(body):
                response = await server.open(request.path, streamed(body) if body.get("stream") else body)
            yield EngineReply(await stack.enter_async_context(response))

    async def _through_pair(self, request: EngineRequest, calls: Sequence[Call], stack: AsyncExitStack) -> EngineReply:
        if not (partner := self._partner(request)):
            raise ServerError(503, "It is one half of a pair, and no decode worker is ready.")
        body, (first, *others) = calls[0].body, each_choice(calls, request.reserve)
        pair = Pair(self._server, partner, request.on_decode_failure, MAX_BODY_BYTES // (1 + len(others)))
        if body.get("echo") and body.get("logprobs") is not None:
            raise ServerError(400, "This model's workers are prefill/decode pairs, which give `echo` no `logprobs`.")
        if "messages" in body and "input_ids" not in body:
            await pair.check_rendering(calls[0])
        # The others then find the first one's prompt in the cache.
        started = [await pair.begin(first, stack)]
        if not others:
            return EngineReply(started[0].response, started[0].report, started[0].events)
        started += await together(*(pair.begin(call, stack) for call in others))
        events = merged([one.events for one in started], len(started) // len(calls))
        return EngineReply(started[0].response, started[0].report if len(calls) == 1 else None, events)


def _salt(plan: Plan) -> Json:
    return {"cache_salt": secrets.token_hex(16) if plan.cold else digest(plan.tenant.encode())}

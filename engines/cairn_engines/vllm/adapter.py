"""The adapter. A prompt is rendered once, and its tokens go to every server that computes a part of it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import replace

import msgspec

from cairn_engines.adapter import EngineReply, EngineRequest, OnProgress, streamed
from cairn_engines.client import FAILURES, generating
from cairn_engines.exact_turns import ExactTurns, as_sampled
from cairn_engines.interface import Target
from cairn_engines.no_output import allowing_no_output
from cairn_engines.tool_choice import without_allowed_tools
from cairn_engines.vllm.continuation import Continuation
from cairn_engines.vllm.media import with_scoped_media
from cairn_engines.vllm.prompt import Prompt
from cairn_engines.vllm.server import VllmServer
from cairn_engines.vllm.transfer import KvTransfer, salt_for
from cairn_engines.wire import CHAT_PATH, MAX_TEXT, Plan, PrefillResult, Status
from cairn_prompt import Json
from cairn_prompt.prefixes import Prefix, starting
from cairn_prompt.splices import Splice
from cairn_prompt.stable_prefix import next_requests
from cairn_store.token_records import AfterLoop, TokenRecord

# Each of these needs the whole prompt computed or rendered by the server that answers.
_NEEDS_ONE_SERVER = (
    "echo",
    "use_beam_search",
    "truncate_prompt_tokens",
    "return_prompt_text",
)


class VllmAdapter:
    def __init__(self, target: Target) -> None:
        self._turns, self._peers = ExactTurns(target.redis), target.peers
        self._server = self.renderer = VllmServer(target)

    @property
    def shares_state(self) -> bool:
        return self._server.metrics.has_nixl

    async def status(self) -> Status:
        await self._server.refresh()
        metrics, retention = self._server.metrics, self._server.retention
        return Status(
            model=self._server.model.id,
            boot=self._server.boot,
            run=str(self._server.runs),
            anonymous=not metrics.started,
            match_unit=metrics.unit,
            keeps_replies=retention.keeps_replies,
            running=metrics.running,
            waiting=metrics.waiting,
            free_tokens=metrics.free_tokens,
            cache_tokens=metrics.kept_tokens,
            written_tokens=metrics.written_tokens,
            note=" ".join(self._server.notes)[:MAX_TEXT],
        )

    @allowing_no_output
    @asynccontextmanager
    async def decode(self, request: EngineRequest) -> AsyncIterator[EngineReply]:
        server, plan, request = self._server, request.plan, await self._with_lora(_as_vllm_takes_it(request))
        if request.thinking_budget is not None and await server.limits_thinking():
            budget = {"thinking_token_budget": request.thinking_budget}
            request = msgspec.structs.replace(request, body=budget | request.body)
        if _needs_one_server(request.body):
            await request.on_count(await server.count_prompts(request.path, request.body))
            body = streamed(request.body) if request.body.get("stream") else request.body
            with generating(body):
                response = await server.open(request.path, body | salt_for(server, plan))
            async with response:
                yield EngineReply(response)
            return

        rendered, (record, job, after_loop) = await asyncio.gather(
            server.render(request.path, request.body), self._turns.read(plan.parent)
        )
        await request.on_count(len(rendered.tokens))
        prompt, splices = await self._as_sampled(rendered, record)
        going_on = Continuation(server, prompt, request.begun) if request.begun else None
        prompt, start = (going_on.prompt, going_on.start) if going_on else (prompt, [])
        transfer = self._transfer(prompt, plan)
        transfer.consider([*record.marks, *job.marks, *after_loop.marks])
        del record  # It has a whole reply's tokens, which no budget counts.
        if job.running and starting(prompt.identity, [job.running]):
            transfer.waited_from(max(transfer.held.values()))
            transfer.consider((await self._turns.join(plan.parent, job)).marks)

        async with transfer.to(prompt.whole(server.context_tokens)) as stream:
            events, amend = (
                (going_on.events(stream), going_on.amend) if going_on else (stream.events(), stream.take_from)
            )
            # With the reasoning hidden, so are its tokens.
            so_far = (
                (lambda: start + stream.sampled_before_end()) if request.body.get("include_reasoning", True) else None
            )
            yield EngineReply(stream.response, transfer.report, events, amend, len(prompt.tokens), so_far)
        reply = [*start, *stream.sampled] if rendered.exact else None
        await self._turns.record(request, TokenRecord(transfer.marks, splices), rendered.tokens, reply)

    async def prefill_ahead(self, request: EngineRequest, on_progress: OnProgress) -> PrefillResult:
        server, plan, request = self._server, request.plan, await self._with_lora(_as_vllm_takes_it(request))
        if _needs_one_server(request.body):
            return PrefillResult()
        record, job, after_loop = await self._turns.read(plan.conversation)
        one, other = next_requests(request.body, after_loop=request.after_loop)
        rendered = await server.render(CHAT_PATH, one)
        stable = rendered.tokens.shared_with((await server.render_chat(other)).tokens)
        prompt, _ = await self._as_sampled(rendered, record)
        count = server.metrics.aligned(
            min(stable, len(rendered.tokens) - 1) + len(prompt.tokens) - len(rendered.tokens)
        )
        transfer = self._transfer(prompt, plan)
        transfer.consider([*record.marks, *job.marks])
        from_turns = max(transfer.held.values())
        transfer.consider(after_loop.marks)
        reused, known = max(transfer.held.values()), transfer.marks
        if transfer.held[server] >= count:
            return PrefillResult(count)
        if not prompt.can_cut(count + 1):
            return PrefillResult()
        # The next turn does not start with a prefix for after the loop, so it has nothing to join.
        prefix = Prefix.of(prompt.identity[:count])
        async with (
            nullcontext() if request.after_loop else self._turns.running(request, prefix, lambda: transfer.marks)
        ):
            if not await on_progress(reused):
                return PrefillResult()
            # A checkpoint is left one token short of a prompt's end.
            async with server.while_answering(), transfer.to(prompt.cut(count + 1), needs_sampled=False) as stream:
                await stream.drain()
        if request.after_loop:
            await self._turns.save(request, AfterLoop([mark for mark in transfer.marks if mark not in known]))
        return PrefillResult(count, max(0, count - reused), reused - from_turns)

    async def _with_lora(self, request: EngineRequest) -> EngineRequest:
        """vLLM keys its cache by the adapter. A helper that lacks it refuses its part, and the turn does without."""
        if (lora := request.lora) is None:
            return request
        await self._server.loras.load(lora)
        plan = request.plan
        for helper in filter(
            None, map(self._peer, [*plan.peers, *([plan.handover.prefill_url] if plan.handover else [])])
        ):
            with suppress(*FAILURES):
                async with helper.while_answering():
                    await helper.loras.load(lora)
        return msgspec.structs.replace(request, body=request.body | {"model": lora.id})

    def _transfer(self, prompt: Prompt, plan: Plan) -> KvTransfer:
        prefill = self._peer(plan.handover.prefill_url) if plan.handover else None
        return KvTransfer(prompt, plan, self._server, prefill, list(filter(None, map(self._peer, plan.peers))))

    def _peer(self, url: str) -> VllmServer | None:
        adapter = self._peers.get(url)
        return adapter._server if isinstance(adapter, VllmAdapter) else None

    async def _as_sampled(self, rendered: Prompt, record: TokenRecord) -> tuple[Prompt, list[Splice]]:
        if not rendered.exact:
            return rendered, []
        tokens, splices = await as_sampled(rendered.tokens, record, self._server.spell, self._server.context_tokens)
        return replace(rendered, tokens=tokens), splices


def _as_vllm_takes_it(request: EngineRequest) -> EngineRequest:
    return msgspec.structs.replace(
        request, body=with_scoped_media(without_allowed_tools(request.body), request.plan.tenant)
    )


def _needs_one_server(body: Json) -> bool:
    prompt = body.get("prompt")
    several = (body.get("n") or 1) > 1 or (isinstance(prompt, list) and not all(isinstance(one, int) for one in prompt))
    is_set = any(body.get(name) is not None for name in ("prompt_logprobs", "suffix"))  # Even 0 and "" count.
    return several or is_set or any(map(body.get, _NEEDS_ONE_SERVER))

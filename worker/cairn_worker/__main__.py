"""The llama.cpp worker's process. It listens once the model is loaded, so an open port means ready."""

import asyncio
import logging
import os
import secrets
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import uvloop
import xllamacpp
from aiohttp import web

from cairn_engines.client import new_session
from cairn_engines.llamacpp.server import LlamaCpp
from cairn_engines.wire import TOKEN_VARIABLE
from cairn_logs import log_as_json
from cairn_worker.encoder import Encoder
from cairn_worker.peers import Peers
from cairn_worker.prefill import BATCH_TOKENS
from cairn_worker.prompts import Prompts
from cairn_worker.server import Worker
from cairn_worker.service import Service
from cairn_worker.settings import Settings, parse_settings
from cairn_worker.snapshot_store import SnapshotStore
from cairn_worker.tokenizer import Tokenizer
from cairn_worker.weights.gguf_file import find_gguf, find_projector
from cairn_worker.weights.sources import SourceError

_ERRORS_ONLY = 1
log = logging.getLogger("cairn_worker")

_SWEEP_S = 5
_SHUTDOWN_S = 0.1


def start_server(settings: Settings, gguf: Path, projector: Path | None, key: str) -> Any:
    """Starts llama.cpp in this process, on a loopback port that takes only this key. Keep the result alive."""
    params = xllamacpp.CommonParams()
    params.model.path = str(gguf)
    params.mmproj.path = str(projector or "")
    params.chat_template = settings.chat_template
    params.model_alias = {settings.served_name}
    params.hostnames, params.port, params.api_keys = ["127.0.0.1"], 0, [key]
    params.n_parallel = settings.parallel
    params.n_ctx = settings.parallel * settings.context_length
    params.n_batch = BATCH_TOKENS
    params.n_gpu_layers = settings.gpu_layers
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = settings.threads
    params.slot_save_path = f"{settings.store_dir}/"
    # The worker owns the slots. The server's own caches would change them behind its back, and across teams.
    params.cache_ram_mib, params.cache_idle_slots, params.n_ctx_checkpoints = 0, False, 0
    params.endpoint_metrics, params.ui, params.verbosity = True, False, _ERRORS_ONLY
    if settings.task != "generate":
        # An encoder computes each text in one piece.
        params.embedding, params.n_batch, params.n_ubatch = True, settings.context_length, settings.context_length
    if settings.task == "rerank":
        params.pooling_type = xllamacpp.llama_pooling_type.LLAMA_POOLING_TYPE_RANK
    return xllamacpp.Server(params)


async def serve(settings: Settings, token: str, engine_url: str, engine_key: str) -> None:
    async with new_session() as session:
        engine = LlamaCpp(session, engine_url, engine_key)
        context_tokens = (await engine.call("/props"))["default_generation_settings"]["n_ctx"]
        if context_tokens < settings.context_length:
            log.warning("the model was trained on %d tokens, so that is its context length", context_tokens)
        if settings.task != "generate":
            await _listen(Encoder(token, engine, settings.parallel), settings)
            return
        store = SnapshotStore(settings.store_dir, settings.capacity_bytes, settings.ttl_s)
        prompts = Prompts(engine, await Tokenizer.learn(engine), store, context_tokens)
        worker = Worker(settings, token, engine, store, prompts, Peers(session, store, token, settings.revision))
        sweeping = asyncio.create_task(_keep_swept(store))
        await _listen(worker, settings)
        sweeping.cancel()


async def _listen(service: Service, settings: Settings) -> None:
    runner = web.AppRunner(
        service.application(), handler_cancellation=True, access_log=None, shutdown_timeout=_SHUTDOWN_S
    )
    terminated = asyncio.Event()
    if settings.drain_s:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
    await runner.setup()
    await web.TCPSite(runner, settings.host, settings.port).start()
    await terminated.wait()
    log.info("finishing the open requests")
    with suppress(TimeoutError):
        async with asyncio.timeout(settings.drain_s):
            await service.until_idle()
    await runner.cleanup()


async def _keep_swept(store: SnapshotStore) -> None:
    while True:
        await asyncio.sleep(_SWEEP_S)
        store.sweep()


def main() -> None:
    log_as_json()
    token, engine_key = os.environ.get(TOKEN_VARIABLE), secrets.token_hex()
    if not token:
        sys.exit(f"Set {TOKEN_VARIABLE} to the deployment's token.")
    try:
        settings = parse_settings(sys.argv[1:])
        server = start_server(settings, find_gguf(settings.weights), find_projector(settings.weights), engine_key)
        uvloop.run(serve(settings, token, server.listening_address, engine_key))
    except (SourceError, OSError, RuntimeError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()

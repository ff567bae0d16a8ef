#!/usr/bin/env python3
"""Stands in for `vllm serve` on Ray, whose backend needs GPUs. A reply names the hosts that ran a task for it."""

import argparse
import asyncio
import json
import socket
import time

import ray
from aiohttp import web
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

MODEL = "ray-engine"
TOKENIZER_PATHS = ("/tokenize", "/detokenize")


@ray.remote(num_cpus=0)
def host_name():
    return socket.gethostname()


async def hosts(node_ids):
    places = [NodeAffinitySchedulingStrategy(node_id, soft=False) for node_id in node_ids]
    names = await asyncio.gather(*(host_name.options(scheduling_strategy=place).remote() for place in places))
    return " ".join(sorted(names))


async def application():
    # Like vLLM, it keeps to the nodes that were there when it started, and fails without one of them.
    node_ids = [node["NodeID"] for node in ray.nodes() if node["Alive"]]
    print(f"the engine started on {await hosts(node_ids)}", flush=True)

    async def health(_):
        return web.Response()

    async def models(_):
        return web.json_response({"object": "list", "data": [{"id": MODEL, "object": "model", "owned_by": "cairn"}]})

    async def chat(request):
        body = await request.json()
        model = body.get("model", MODEL)
        message = {"role": "assistant", "content": await hosts(node_ids)}
        head = {"id": "chatcmpl-ray", "object": "chat.completion", "created": int(time.time()), "model": model}
        usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
        choice = {"index": 0, "delta" if body.get("stream") else "message": message, "finish_reason": "stop"}
        reply = head | {"choices": [choice], "usage": usage}
        if body.get("stream"):
            return web.Response(text=f"data: {json.dumps(reply)}\n\ndata: [DONE]\n\n", content_type="text/event-stream")
        return web.json_response(reply)

    async def one_empty_token(_):
        return web.json_response({"tokens": [0], "prompt": ""})

    async def finish(_):
        # Long enough for a launcher that does not wait to have taken a node away.
        await asyncio.sleep(2)
        print(f"the engine finished on {await hosts(node_ids)}", flush=True)

    app = web.Application()
    app.add_routes([web.get("/health", health), web.get("/v1/models", models), web.post("/v1/chat/completions", chat)])
    # The least that the router's vLLM adapter needs.
    app.add_routes([web.get("/metrics", health), *(web.post(path, one_empty_token) for path in TOKENIZER_PATHS)])
    app.on_cleanup.append(finish)
    return app


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False, add_help=False)
    parser.add_argument("--help", type=lambda _: parser.exit())
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    options, _ = parser.parse_known_args()
    # "auto" takes RAY_ADDRESS, and never starts a cluster of its own.
    ray.init("auto")
    web.run_app(application(), host=options.host, port=options.port, print=None)


if __name__ == "__main__":
    main()

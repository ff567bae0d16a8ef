"""A llama.cpp server with its own defaults for caches and checkpoints, as people run one.

python -m tests.rigs.stock_llamacpp MODEL.gguf PORT [OPTIONS]
"""

import argparse
import signal

import xllamacpp

from tests.rigs.templates import llamacpp_template

CONTEXT_TOKENS = 16384

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("port", type=int)
    parser.add_argument("--slots", type=int, default=4)
    parser.add_argument("--unified", action="store_true", help="one KV cache for all slots, as llama-server has it")
    parser.add_argument("--preserve", action="store_true", help="keep earlier reasoning, as llama-server does")
    parser.add_argument("--template", help="a vendor's, under whose name the model is then served")
    parser.add_argument("--projector", default="")
    arguments = parser.parse_args()

    params = xllamacpp.CommonParams()
    params.model.path, params.model_alias = arguments.model, {arguments.template or "scripted"}
    params.chat_template = llamacpp_template(arguments.template) if arguments.template else ""
    params.default_template_kwargs = {"preserve_reasoning": "true"} if arguments.preserve else {}
    params.mmproj.path = arguments.projector
    params.hostnames, params.port = ["127.0.0.1"], arguments.port
    params.n_parallel, params.n_ctx = arguments.slots, arguments.slots * CONTEXT_TOKENS
    params.kv_unified = arguments.unified
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = 1
    params.endpoint_metrics = True
    server = xllamacpp.Server(params)
    signal.pause()

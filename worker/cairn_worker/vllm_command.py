"""vLLM's command line and environment, as pure functions of the resource."""

import json

from cairn_crds.model_deployment import ModelDeployment, Role
from cairn_worker.weights import Weights

NIXL_PORT = 5600
STARTUP_S = 3600

_KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}


def vllm_command(deployment: ModelDeployment, role: Role, weights: Weights, host: str, port: int) -> list[str]:
    spec = deployment.spec
    engine, pool = spec.engine, spec.pool(role)
    connector = {"kv_connector": "NixlConnector", "kv_role": _KV_ROLES[role]}
    flags = {
        "--revision": weights.revision,
        "--served-model-name": deployment.served_name,
        "--host": host,
        "--port": port,
        "--max-model-len": spec.model.context_length,
        "--trust-remote-code": spec.model.trust_remote_code,
        "--chat-template": spec.model.chat_template,
        "--enable-prefix-caching": True,
        "--enable-prompt-tokens-details": True,
        "--enable-scale-out": True,
        "--prefix-match-unit": engine.prefix_match_unit,
        "--enable-auto-tool-choice": engine.tool_call_parser is not None,
        "--tool-call-parser": engine.tool_call_parser,
        "--reasoning-parser": engine.reasoning_parser,
        "--tensor-parallel-size": pool.tensor,
        "--pipeline-parallel-size": pool.pipeline,
        "--enable-expert-parallel": pool.parallelism and pool.parallelism.expert,
        "--distributed-executor-backend": pool.nodes > 1 and "ray",
        "--kv-transfer-config": spec.prefill and json.dumps(connector, separators=(",", ":")),
        "--shutdown-timeout": spec.rollout.drain_s,
    }
    given = [flag if value is True else f"{flag}={value}" for flag, value in flags.items() if value]
    return ["vllm", "serve", weights.place, *given, *engine.args, *pool.args]


def vllm_environment(deployment: ModelDeployment, token: str, address: str) -> dict[str, str]:
    environment = {
        "VLLM_API_KEY": token,
        "VLLM_HOST_IP": address,
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_ENGINE_READY_TIMEOUT_S": str(STARTUP_S),
        # Above the router's idle time-out, or a reused connection is reset.
        "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "120",
    }
    nixl = {
        "VLLM_NIXL_SIDE_CHANNEL_HOST": address,
        "VLLM_NIXL_SIDE_CHANNEL_PORT": str(NIXL_PORT),
        # The layout in which a hybrid model's state can be moved. Other models ignore it.
        "VLLM_SSM_CONV_STATE_LAYOUT": "DS",
    }
    return environment | (nixl if deployment.spec.prefill else {})

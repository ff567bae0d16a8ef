"""vLLM's command line and environment, as pure functions of the resource."""

import json
import math
import re

from cairn_crds.engine import Transfer
from cairn_crds.flags import block_size, joined
from cairn_crds.model_deployment import ModelDeployment, ModelDeploymentSpec, Role
from cairn_engines.runtime import STARTUP_S, LaunchOptions, Runtime, as_flags, kernels_environment

_KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}
_SHARED_MEMORY_GIB = 20
# It picks an attention back end before it rounds the block up, and those for sparse MLA need a multiple of this.
_MIN_BLOCK_TOKENS = 64
_API_SERVERS = r"(^|=)(--api-s|-asc\b)"
# Not FlashInfer's, which is reported to crash on a shared file system.
_COMPILE_DIRS = {
    "VLLM_CACHE_ROOT": "vllm",
    "TRITON_CACHE_DIR": "triton",
    "TILELANG_CACHE_DIR": "tilelang",
}

_UNTIL_IDLE = """\
import http.client, os, re, time
deadline = time.time() + {drain_s}
while time.time() < deadline:
    server = http.client.HTTPConnection(os.environ["VLLM_HOST_IP"], {port}, timeout=30)
    server.request("GET", "/metrics")
    if not re.search(rb"(?m)^vllm:num_requests_(running|waiting){{.*}} [1-9]", server.getresponse().read()):
        break
    time.sleep(1)
"""
# With no KV transfer, 0.36 ignores a chat's token ids unless it has this flag, and 0.33 exits if it is given that.
_WITH_TOKEN_IDS = """\
flag=enable-prompt-token-ids
if "$1" serve --help=$flag | grep -e --$flag >/dev/null; then exec "$@" --$flag; else exec "$@"; fi
"""
_TO_GENERATE = dict.fromkeys(
    (
        "--enable-prefix-caching",
        "--enable-prompt-tokens-details",
        "--enable-scale-out",
        "--enable-tokenizer-info-endpoint",
    ),
    True,
)
# With no cache, no team can tell what another has sent.
_TO_ENCODE = {"--runner": "pooling", "--no-enable-prefix-caching": True}
# vLLM's own defaults refuse a rank above 16, and let one adapter's requests hold up all others'.
_FOR_ADAPTERS = {"--enable-lora": True, "--max-lora-rank": 64, "--max-loras": 4}


class VllmRuntime(Runtime):
    type = executable = "vllm"
    health_path = "/health"
    transfer_port = ("nixl", 5600)
    needs_ray = True
    writes_to_root = True  # It compiles kernels at start-up, and as root may put some in the installed packages.
    refuses_while_stopping = True
    error_lines = r"\w(Error|Exception): |: error: "

    def command(self, deployment: ModelDeployment, role: Role, options: LaunchOptions) -> list[str]:
        spec = deployment.spec
        engine, pool = spec.engine, spec.pool(role)
        connector, unit = _connector(spec, role), engine.prefix_match_unit
        ranks_span_nodes = pool.data > 1 and pool.nodes > 1
        flags = {
            "--revision": options.weights.revision,
            "--served-model-name": deployment.served_name,
            "--host": options.host,
            "--port": options.port,
            "--max-model-len": spec.model.context_length,
            "--trust-remote-code": spec.model.trust_remote_code,
            "--chat-template": spec.model.chat_template,
            **(_TO_GENERATE if spec.model.generates else _TO_ENCODE),
            **({} if spec.model.adapters is None else _FOR_ADAPTERS),
            "--prefix-match-unit": unit,
            # A hybrid model's block is rounded up to a multiple of this, so the unit then divides it.
            "--block-size": unit and not block_size(pool.args, engine.args) and math.lcm(unit, _MIN_BLOCK_TOKENS),
            "--enable-auto-tool-choice": engine.tool_call_parser is not None,
            "--tool-call-parser": engine.tool_call_parser,
            "--reasoning-parser": engine.reasoning_parser,
            "--tensor-parallel-size": pool.tensor,
            "--pipeline-parallel-size": pool.pipeline,
            "--data-parallel-size": pool.data > 1 and pool.data,
            "--data-parallel-size-local": ranks_span_nodes and max(1, pool.data // pool.nodes),
            "--data-parallel-backend": ranks_span_nodes and "ray",
            "--enable-expert-parallel": pool.expert,
            "--distributed-executor-backend": pool.nodes > 1 and "ray",
            "--kv-transfer-config": connector and json.dumps(connector, separators=(",", ":")),
            # The plug-in would set this itself. Named here, it stops a vLLM that lacks the plug-in.
            "--worker-cls": bool(engine.kernels) and "cairn_kernels.plugin.worker.Worker",
            "--shutdown-timeout": spec.rollout.drain_s,
        }
        # These come last, and so win, since recipes that users copy have their opposites.
        for_transfers = {
            "--scheduling-policy": spec.prefill and "priority",
            # A prefill worker loads state too, and only a consumer keeps a load from racing a step that is in flight.
            "--no-async-scheduling": role == "prefill",
        }
        arguments = [*as_flags(flags), *engine.args, *pool.args, *as_flags(for_transfers)]
        return ["vllm", "serve", options.weights.place, *arguments]

    def wrapper(self, spec: ModelDeploymentSpec) -> list[str]:
        return ["sh", "-c", _WITH_TOKEN_IDS, "sh"] if spec.model.generates and not spec.prefill else []

    def environment(self, deployment: ModelDeployment, role: Role, options: LaunchOptions) -> dict[str, str]:
        environment = {
            "VLLM_API_KEY": options.token,
            "VLLM_HOST_IP": options.host,
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_ENGINE_READY_TIMEOUT_S": str(STARTUP_S),
            # Above the router's idle time-out, or a reused connection is reset.
            "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "120",
        }
        environment |= kernels_environment(deployment.spec)
        if deployment.spec.model.adapters is not None:
            environment["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
        if options.compile_dir:
            environment |= {name: str(options.compile_dir / folder) for name, folder in _COMPILE_DIRS.items()}
        if 1 < (pool := deployment.spec.pool(role)).data < pool.nodes:
            environment["VLLM_RAY_DP_PACK_STRATEGY"] = "span"
        nixl = {
            "VLLM_NIXL_SIDE_CHANNEL_HOST": options.host,
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(options.transfer_port),
            # The layout in which a hybrid model's state can be moved. Other models ignore it.
            "VLLM_SSM_CONV_STATE_LAYOUT": "DS",
        }
        return environment | (nixl if deployment.spec.prefill else {})

    def before_stop(self, spec: ModelDeploymentSpec, role: Role, port: int) -> str:
        """With several API processes, as each rank brings one, it fails open requests whatever its shutdown timeout.

        So does 0.33 on several nodes, where Ray replaces its handler of SIGTERM.
        """
        pool = spec.pool(role)
        has_several = (
            pool.data > 1 or pool.nodes > 1 or re.search(_API_SERVERS, joined([*spec.engine.args, *pool.args]))
        )
        return _UNTIL_IDLE.format(drain_s=spec.rollout.drain_s, port=port) if has_several else ""

    def restart_settings(self, spec: ModelDeploymentSpec) -> list[object]:
        return [
            spec.prefill is not None,
            *filter(None, [spec.checkpoints.capacity_bytes, spec.model.adapters is not None]),
        ]

    def shared_memory_gib(self, spec: ModelDeploymentSpec) -> int:
        """It keeps the KV cache that it offloads in /dev/shm."""
        return _SHARED_MEMORY_GIB + math.ceil((spec.checkpoints.capacity_bytes or 0) / 2**30)

    def host_memory_bytes(self, spec: ModelDeploymentSpec, role: Role) -> int:
        """A rank that spans nodes wants room for all of its share on each of them."""
        pool = spec.pool(role)
        return (spec.checkpoints.capacity_bytes or 0) // min(pool.nodes, pool.data)


def _connector(spec: ModelDeploymentSpec, role: Role) -> dict[str, object] | None:
    def connector(name: str, kv_role: str = "kv_both", **settings: object) -> dict[str, object]:
        extra = {"kv_connector_extra_config": settings} if settings else {}
        return {"kv_connector": name, "kv_role": kv_role, **extra}

    connectors = []
    if spec.prefill:
        transfer = spec.engine.transfer or Transfer.default()
        backends = {"backends": transfer.backends} if transfer.backends else {}
        connectors.append(connector("NixlConnector", _KV_ROLES[role], **backends))
    if capacity := spec.checkpoints.capacity_bytes:
        # --kv-offloading-size would silently replace NIXL. Each data-parallel rank takes this much.
        share = capacity // spec.pool(role).data
        connectors.append(connector("OffloadingConnector", cpu_bytes_to_use=share, offload_prompt_only=False))
    if len(connectors) > 1:
        return connector("MultiConnector", connectors=connectors)
    return next(iter(connectors), None)

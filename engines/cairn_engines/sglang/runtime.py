"""SGLang's command line and environment, as pure functions of the resource."""

import json

from cairn_crds.flags import joined
from cairn_crds.model_deployment import ModelDeployment, ModelDeploymentSpec, Role
from cairn_engines.runtime import HEAD_HOST, NODE_RANK, LaunchOptions, Runtime, as_flags, kernels_environment

_SHARED_MEMORY_GIB = 20
_RENDEZVOUS_PORT = 5700
# It reads a template from a file only, and its key from no variable.
_TEMPLATE_FILE, _KEY_FILE = "chat-template.jinja", "key.yaml"


class SglangRuntime(Runtime):
    type = executable = "sglang"
    health_path = "/ready"
    liveness_probe = ("/health", 30)  # It generates a token, and gives up after 20 s.
    transfer_port = ("bootstrap", 8998)
    pairs = True
    writes_to_root = True  # It compiles kernels at start-up, some of them into the installed packages.
    error_lines = r"\w(Error|Exception): |: error: "

    def command(self, deployment: ModelDeployment, role: Role, options: LaunchOptions) -> list[str]:
        spec = deployment.spec
        engine, pool = spec.engine, spec.pool(role)
        arguments, offloaded = [*engine.args, *pool.args], _offloaded_bytes(spec, role)
        # A ratio to the GPU's cache stands in for the size, which DeepSeek V4 refuses.
        offloaded_gb = 0 if "--hicache-ratio" in joined(arguments) else max(1, offloaded // pool.processes // 10**9)
        flags = {
            "--model-path": options.weights.place,
            "--revision": options.weights.revision,
            "--served-model-name": deployment.served_name,
            "--host": options.host,
            "--port": options.port,
            "--api-key": not options.files_are_private and options.token,
            "--context-length": spec.model.context_length,
            "--trust-remote-code": spec.model.trust_remote_code,
            "--chat-template": spec.model.chat_template and options.files_dir / _TEMPLATE_FILE,
            "--enable-cache-report": True,
            "--enable-metrics": True,
            # This cache and that of encoded media ignore the salt. By their speed they would show teams each other's.
            "--mm-preprocess-cache-size-mb": "0",
            "--tool-call-parser": engine.tool_call_parser,
            "--reasoning-parser": engine.reasoning_parser,
            # Its ranks of data-parallel attention are parts of one tensor-parallel group.
            "--tp-size": pool.tensor * pool.data,
            "--attn-dp-size": pool.data > 1 and pool.data,
            "--ep-size": pool.expert and pool.tensor * pool.data,
            "--pp-size": pool.pipeline,
            "--nnodes": pool.nodes > 1 and pool.nodes,
            "--node-rank": pool.nodes > 1 and NODE_RANK,
            "--dist-init-addr": pool.nodes > 1 and f"{HEAD_HOST}:{_RENDEZVOUS_PORT}",
            "--disaggregation-mode": spec.prefill and role,
            "--disaggregation-transfer-backend": spec.prefill and "nixl",
            "--disaggregation-bootstrap-port": spec.prefill and options.transfer_port,
            "--enable-hierarchical-cache": bool(offloaded),
            "--hicache-size": offloaded and offloaded_gb,
        }
        key = ["--config", str(options.files_dir / _KEY_FILE)] if options.files_are_private else []
        # SGLang only logs a plug-in that fails. This module stops it instead, and so does an image that lacks it.
        program = ["python3", "-m", "cairn_kernels.sglang"] if engine.kernels else ["sglang"]
        return [*program, "serve", *as_flags(flags), *key, *arguments]

    def files(self, deployment: ModelDeployment, options: LaunchOptions) -> dict[str, str]:
        files = {
            _TEMPLATE_FILE: deployment.spec.model.chat_template,
            _KEY_FILE: json.dumps({"api-key": options.token}) if options.files_are_private else None,
        }
        return {name: text for name, text in files.items() if text}

    def environment(self, deployment: ModelDeployment, role: Role, options: LaunchOptions) -> dict[str, str]:
        transfer = deployment.spec.engine.transfer
        environment = {
            "SGLANG_HOST_IP": options.host,
            "SGLANG_VLM_CACHE_SIZE_MB": "0",
            # Above the router's idle time-out, or a reused connection is reset.
            "SGLANG_TIMEOUT_KEEP_ALIVE": "120",
            "SGLANG_DISAGGREGATION_NIXL_BACKEND": transfer and next(iter(transfer.backends), None),
            # Its least. A decode server that misses a prefill server's restart waits 300 s for the old one.
            "SGLANG_DISAGGREGATION_HEARTBEAT_INTERVAL": deployment.spec.prefill and 2,
            "SGLANG_CACHE_DIR": options.compile_dir and options.compile_dir / "sglang",
            "SGLANG_JIT_CACHE_DIR": options.compile_dir and options.compile_dir / "sglang-jit",
            # It would follow the first, and is reported to crash on a shared file system.
            "FLASHINFER_WORKSPACE_BASE": options.compile_dir and options.store_dir,
        }
        return {name: str(value) for name, value in environment.items() if value} | kernels_environment(deployment.spec)

    def restart_settings(self, spec: ModelDeploymentSpec) -> list[object]:
        return [spec.prefill is not None, spec.checkpoints.capacity_bytes]

    def shared_memory_gib(self, spec: ModelDeploymentSpec) -> int:
        return _SHARED_MEMORY_GIB

    def host_memory_bytes(self, spec: ModelDeploymentSpec, role: Role) -> int:
        return _offloaded_bytes(spec, role) // spec.pool(role).nodes


def _offloaded_bytes(spec: ModelDeploymentSpec, role: Role) -> int:
    """The decode half of a pair keeps no cache."""
    return 0 if spec.prefill and role == "decode" else spec.checkpoints.capacity_bytes or 0

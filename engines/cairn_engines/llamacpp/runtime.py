"""The command line of Cairn's llama.cpp worker, as a pure function of the resource."""

from cairn_crds.model_deployment import ModelDeployment, ModelDeploymentSpec, Role
from cairn_engines.runtime import LaunchOptions, Runtime

DEFAULT_CONTEXT_TOKENS = 32768
# An encoder's memory grows with the square of this.
_DEFAULT_ENCODER_TOKENS = 2048
DEFAULT_CAPACITY_BYTES = 4 * 2**30


class LlamaCppRuntime(Runtime):
    type = "llamacpp"
    loads_gguf = True

    def command(self, deployment: ModelDeployment, role: Role, options: LaunchOptions) -> list[str]:
        spec = deployment.spec
        capacity = spec.checkpoints.capacity_bytes
        default_tokens = DEFAULT_CONTEXT_TOKENS if spec.model.generates else _DEFAULT_ENCODER_TOKENS
        return [
            *("python3", "-m", "cairn_worker"),
            *options.weights.flags,
            f"--served-name={deployment.served_name}",
            f"--revision={options.revision}",
            f"--context-length={spec.model.context_length or default_tokens}",
            *([] if spec.model.generates else [f"--task={spec.model.task}"]),
            f"--capacity-bytes={DEFAULT_CAPACITY_BYTES if capacity is None else capacity}",
            f"--ttl-s={spec.checkpoints.ttl_s}",
            *([f"--chat-template={spec.model.chat_template}"] if spec.model.chat_template else []),
            f"--store-dir={options.store_dir}",
            f"--host={options.host}",
            f"--port={options.port}",
            f"--drain-s={options.drain_s}",
            f"--threads={options.threads}",
            *spec.engine.args,
            *spec.pool(role).args,
        ]

    def restart_settings(self, spec: ModelDeploymentSpec) -> list[object]:
        return [spec.checkpoints.capacity_bytes, spec.checkpoints.ttl_s]

"""`spec.engine`: the program that runs the model."""

from typing import Annotated, Literal

from pydantic import Field

from cairn_crds.checks import Check, matches, refuses
from cairn_crds.flags import Arguments
from cairn_crds.resource import DNS_NAME, OpenSection, SecretKeyRef, Section

_Word = Annotated[str, Field(max_length=512), matches(r"\S+", "must be one word, with no spaces")]


class OptionalSecretKeyRef(SecretKeyRef):
    optional: bool = Field(False, description="Start even if the Secret or its key is missing.")


class EnvSource(OpenSection):
    secret_key_ref: OptionalSecretKeyRef | None = Field(None, description="A key of a Secret.")


class EnvVar(Section):
    name: Annotated[
        str,
        Field(max_length=253),
        matches(r"[A-Za-z_]\w*", "is not a variable's name; write letters, digits and underscores"),
        refuses(r"CAIRN_.*|VLLM_API_KEY|VLLM_HOST_IP|VLLM_NIXL_SIDE_CHANNEL_.*", "is set by Cairn; remove it"),
    ] = Field(description="The variable's name.")
    value: str | None = Field(None, description="Its value.")
    value_from: EnvSource | None = Field(None, description="Where its value comes from, as in a container's env.")

    checks = (
        Check(
            field="valueFrom",
            message="cannot stand beside value; keep one of the two",
            cel="!has(self.value) || !has(self.valueFrom)",
            holds=lambda variable: variable.value is None or variable.value_from is None,
        ),
    )


class Kernel(Section):
    name: Literal["attention", "indexer", "router-gemm", "moe-routing"] = Field(
        description="attention (for sm_120 only), indexer, router-gemm or moe-routing."
    )


ResourceName = Annotated[
    str, Field(max_length=253), matches(rf"{DNS_NAME}/\w[-.\w]*", "is not a device's resource; write one like rdma/ib")
]


class Transfer(Section):
    backends: list[Annotated[str, Field(max_length=32), matches(r"\w+", "is not a back end; write one like UCX")]] = (
        Field(default_factory=list, max_length=8, description="NIXL's back ends, like LIBFABRIC. Default: UCX.")
    )
    rdma_resource: ResourceName | None = Field(
        None,
        description="An RDMA device's resource, like rdma/ib. Each pod gets one, and runs as root with IPC_LOCK.",
    )


class Engine(Section):
    type: Literal["vllm", "sglang", "llamacpp"] = Field(
        "vllm", description="The inference engine: vllm, sglang or llamacpp."
    )
    image: _Word | None = Field(None, description="The workers' image. Default: the installation's, for this engine.")
    args: Arguments = Field(default_factory=list, description="More flags for every worker. Cairn's own are refused.")
    env: list[EnvVar] = Field(default_factory=list, max_length=64, description="More environment variables.")
    tool_call_parser: _Word | None = Field(None, description="The parser of tool calls, like qwen3_coder.")
    reasoning_parser: _Word | None = Field(None, description="The parser of reasoning, like qwen3.")
    prefix_match_unit: int | None = Field(
        None, ge=1, le=10**6, description="For vllm and a hybrid model, the step of a prefix match in tokens, like 32."
    )
    kernels: list[Kernel] = Field(
        default_factory=list, max_length=4, description="For DeepSeek-V4-Flash, Cairn's kernels to swap in."
    )
    transfer: Transfer | None = Field(None, description="For vllm and sglang, how KV cache moves between workers.")

    checks = (
        Check(
            field="kernels",
            message="is not for the llamacpp engine; remove it",
            cel="self.type != 'llamacpp' || !has(self.kernels) || size(self.kernels) == 0",
            holds=lambda engine: engine.type != "llamacpp" or not engine.kernels,
        ),
        Check(
            field="prefixMatchUnit",
            message="is not for the sglang engine, which picks its own; remove it",
            cel="self.type != 'sglang' || !has(self.prefixMatchUnit)",
            holds=lambda engine: engine.type != "sglang" or engine.prefix_match_unit is None,
        ),
        Check(
            field="transfer",
            message="is not for llamacpp, and sglang takes one back end; remove what is too much",
            cel="!has(self.transfer) || self.type == 'vllm' || (self.type == 'sglang' && "
            "(!has(self.transfer.backends) || size(self.transfer.backends) < 2))",
            holds=lambda engine: (
                engine.transfer is None
                or engine.type == "vllm"
                or (engine.type == "sglang" and len(engine.transfer.backends) < 2)
            ),
        ),
        Check(
            field="kernels",
            message="names a kernel twice; keep one of the two",
            cel="!has(self.kernels) || self.kernels.all(a, self.kernels.exists_one(b, a.name == b.name))",
            holds=lambda engine: len({kernel.name for kernel in engine.kernels}) == len(engine.kernels),
        ),
    )

"""The ModelDeployment resource: one model, and the workers that serve it."""

from typing import Annotated, Literal, get_args

from pydantic import Field

from cairn_crds.checks import Check, matches
from cairn_crds.engine import Engine
from cairn_crds.model import Model
from cairn_crds.pod_template import PodTemplate
from cairn_crds.pools import Pool, PrefillPool
from cairn_crds.quantities import HOLDS_A_CHECKPOINT, Duration, Size, to_bytes, to_seconds
from cairn_crds.resource import Label, Metadata, Section
from cairn_crds.spec_checks import SPEC_CHECKS

Role = Literal["prefill", "decode"]
ROLES: tuple[Role, ...] = get_args(Role)


class Accelerator(Section):
    family: Label | None = Field(
        None,
        description="The nodes' nvidia.com/gpu.family, or any. Default: blackwell, unless computeCapability is given.",
    )
    compute_capability: (
        Annotated[str, Field(max_length=16), matches(r"\d+\.\d+", 'is not a compute capability; write one like "12.0"')]
        | None
    ) = Field(None, description='The nodes\' compute capability: "10.0" for B200, "12.0" for RTX PRO 6000.')
    resource: (
        Annotated[
            str,
            Field(max_length=253),
            matches(r"nvidia\.com/\w[-.+\w]*", "is not a GPU's resource; write one like nvidia.com/mig-2g.48gb"),
        ]
        | None
    ) = Field(
        None,
        description="What `gpus` counts: a MIG profile, like nvidia.com/mig-2g.48gb, or nvidia.com/gpu.shared. "
        "Default: nvidia.com/gpu.",
    )


class Reasoning(Section):
    history: Literal["auto", "strip", "preserve"] = Field(
        "auto",
        description="What becomes of the reasoning before the newest user message: auto (as the chat template has it), "
        "strip or preserve. The current tool loop's is always kept.",
    )
    restore: bool = Field(
        True, description="Put back the reasoning and argument text that a client dropped. Redis then holds replies."
    )
    max_history_tokens: int | None = Field(
        None, ge=0, le=10**9, description="The most tokens of earlier reasoning. The oldest goes, in large steps."
    )


class Checkpoints(Section):
    prefill_ahead: bool = Field(True, description="Compute the next turn's prefix while the person reads.")
    capacity_per_worker: Annotated[Size, HOLDS_A_CHECKPOINT] | None = Field(
        None,
        description="The most that a worker stores, like 256Gi. For vllm and sglang it is offload to host memory, and "
        "off by default. For llamacpp it is on disk, and 4Gi by default.",
    )
    ttl: Duration = Field("1h", description="How long an idle conversation's checkpoints are kept.")
    max_wait_for_room: Duration = Field(
        "2m", description="The longest that a turn waits for room in a full KV cache. Then it runs, and evicts another."
    )

    @property
    def capacity_bytes(self) -> int | None:
        return None if self.capacity_per_worker is None else to_bytes(self.capacity_per_worker)

    @property
    def ttl_s(self) -> float:
        return to_seconds(self.ttl)


class RolloutCheck(Section):
    enabled: bool = Field(False, description="A new revision gets traffic only once it has passed `cairn check`.")
    token_limit: int = Field(30_000, ge=500, le=10**9, description="The longest conversation that the check tries.")
    timeout: Duration = Field("1h", description="How long the check may take, with its retries.")

    @property
    def timeout_s(self) -> int:
        return round(to_seconds(self.timeout))


class Canary(Section):
    percent: int = Field(
        ge=1, le=100, description="The share of new conversations, and of workers. 100 ends the rollout."
    )


class Rollout(Section):
    max_surge: int = Field(1, ge=0, le=1000, description="Workers that a pool may have above its replicas.")
    max_unavailable: int = Field(
        0, ge=0, le=1000, description="Decode workers that may be missing, when there is no room to surge."
    )
    drain_timeout: Duration = Field("10m", description="How long a stopping worker may take to finish its streams.")
    check: RolloutCheck = Field(RolloutCheck.default(), description="A Job that probes a revision for lost context.")
    canary: Canary | None = Field(None, description="Hold a new revision at a share, beside the one before it.")

    checks = (
        Check(
            field="maxSurge",
            message="is 0, as maxUnavailable is, so no worker could be replaced; set one of them to 1 or more",
            cel="self.maxSurge > 0 || self.maxUnavailable > 0",
            holds=lambda rollout: rollout.max_surge or rollout.max_unavailable,
        ),
    )

    @property
    def holds_canary(self) -> bool:
        return self.canary is not None and self.canary.percent < 100

    @property
    def drain_s(self) -> int:
        return round(to_seconds(self.drain_timeout))


class ModelDeploymentSpec(Section):
    model: Model = Field(description="The weights, and the names that they are served under.")
    engine: Engine = Field(Engine.default(), description="The program that runs the model.")
    accelerator: Accelerator = Field(Accelerator.default(), description="Which nodes pods with GPUs run on.")
    prefill: PrefillPool | None = Field(None, description="Omit it, and decode workers prefill for themselves.")
    decode: Pool = Field(Pool.default(), description="The workers that write replies. `kubectl scale` scales them.")
    pod_template: PodTemplate | None = Field(None, description="Merged into every worker's pod.")
    reasoning: Reasoning = Field(Reasoning.default(), description="Which earlier reasoning the model sees.")
    checkpoints: Checkpoints = Field(Checkpoints.default(), description="The saved state of conversations.")
    rollout: Rollout = Field(Rollout.default(), description="How workers are replaced and stopped.")

    checks = SPEC_CHECKS

    @property
    def roles(self) -> tuple[Role, ...]:
        return ROLES if self.prefill else ("decode",)

    @property
    def is_autoscaled(self) -> bool:
        return any(self.pool(role).autoscaling for role in self.roles)

    @property
    def is_asleep(self) -> bool:
        """Once the operator has put its chosen sizes into `replicas`: a request would wake it."""
        return bool(self.decode.autoscaling) and not self.decode.replicas

    def pool(self, role: Role) -> Pool:
        """A prefill pool that was left out is an empty one."""
        return (self.prefill or _NO_POOL) if role == "prefill" else self.decode

    def replicas(self, role: Role) -> int:
        return self.pool(role).replicas

    def ranks(self, role: Role) -> int:
        """The KV caches of each worker. An engine that keeps none balances its ranks itself."""
        return self.pool(role).data if self.model.generates else 1

    def gpus(self, role: Role) -> int:
        """The GPUs of each pod."""
        given = self.pool(role).gpus
        return int(self.engine.type != "llamacpp") if given is None else given


_NO_POOL = Pool.model_validate({"replicas": 0})


class ModelDeployment(Section):
    """One model, served by prefill and decode workers behind Cairn's endpoint."""

    api_version: Literal["serving.cairn.dev/v1alpha1"]
    kind: Literal["ModelDeployment"]
    metadata: Metadata
    spec: ModelDeploymentSpec = Field(description="What to serve, and on what.")

    ignored_fields = ("status",)
    checks = (
        Check(
            field="spec.model.adapters",
            message="has a name twice, or one of the model's own; give each adapter another",
            cel="!has(self.spec.model.adapters) || self.spec.model.adapters.all(a, "
            "(has(self.spec.model.servedName) ? a.name != self.spec.model.servedName : a.name != self.metadata.name)"
            " && !(has(self.spec.model.aliases) && a.name in self.spec.model.aliases) && "
            "self.spec.model.adapters.exists_one(b, a.name == b.name))",
            holds=lambda one: len(one.served_names) == len(one.own_names) + len(one.spec.model.adapters or ()),
        ),
    )

    @property
    def served_name(self) -> str:
        return self.spec.model.served_name or self.metadata.name

    @property
    def own_names(self) -> list[str]:
        """The served name, and then the aliases."""
        return list(dict.fromkeys([self.served_name, *self.spec.model.aliases]))

    @property
    def served_names(self) -> list[str]:
        """With those of its adapters."""
        return list(dict.fromkeys([*self.own_names, *(adapter.name for adapter in self.spec.model.adapters or ())]))

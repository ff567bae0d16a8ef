"""The ModelDeployment resource: one model, and the workers that serve it."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from cairn_crds.quantities import to_bytes, to_seconds
from cairn_crds.resource import Metadata, Section

Role = Literal["prefill", "decode"]
ServedName = Annotated[str, Field(min_length=1)]


class Model(Section):
    source: str = Field(description="Where the weights are: hf://OWNER/REPOSITORY or file:///PATH.")
    revision: str | None = Field(None, description="The branch, tag or commit of an hf:// source.")
    file: str | None = Field(
        None, description="Which GGUF of the source: a file's name, or a quantisation like Q4_K_M."
    )
    served_name: ServedName | None = Field(None, description="The name that clients ask for. Default: metadata.name.")
    aliases: list[ServedName] = Field(default_factory=list, description="More names that clients may ask for.")
    context_length: int | None = Field(None, ge=256, description="The most tokens in one conversation.")

    @field_validator("source")
    @classmethod
    def _known_scheme(cls, source: str) -> str:
        if not re.fullmatch(r"hf://[\w.-]+/[\w.-]+|file:///.+", source):
            raise ValueError(
                f"write hf://OWNER/REPOSITORY or file:///ABSOLUTE/PATH, not {source!r} "
                "(a repository's file or quantisation goes in model.file)"
            )
        return source

    @model_validator(mode="after")
    def _revision_needs_hub(self) -> Self:
        if self.revision and not self.source.startswith("hf://"):
            raise ValueError("revision is only for an hf:// source")
        return self


class Engine(Section):
    type: Literal["vllm", "llamacpp"] = Field("vllm", description="The inference engine.")
    args: list[str] = Field(default_factory=list, description="More flags for every worker's engine.")


class DecodePool(Section):
    replicas: int = Field(1, ge=0, description="The number of workers.")


class PrefillPool(Section):
    replicas: int = Field(1, ge=0, description="The number of workers.")
    min_tokens: int = Field(1024, ge=1, description="A turn with this many tokens to compute goes through the pool.")


class Checkpoints(Section):
    prefill_ahead: bool = Field(True, description="Compute the next turn's prefix while the person reads.")
    capacity_per_worker: str | int | None = Field(None, description="The most that one worker stores, like 4Gi.")
    ttl: str = Field("1h", description="How long an idle conversation's checkpoints are kept.")

    @field_validator("capacity_per_worker", mode="before")
    @classmethod
    def _size(cls, size: str | int) -> str | int:
        to_bytes(size)
        return size

    @field_validator("ttl", mode="before")
    @classmethod
    def _duration(cls, duration: object) -> object:
        to_seconds(str(duration))
        return duration

    @property
    def capacity_bytes(self) -> int | None:
        return None if self.capacity_per_worker is None else to_bytes(self.capacity_per_worker)

    @property
    def ttl_s(self) -> float:
        return to_seconds(self.ttl)


class ModelDeploymentSpec(Section):
    model: Model
    engine: Engine = Engine.model_validate({})
    prefill: PrefillPool | None = Field(None, description="Omit it, and decode workers prefill for themselves.")
    decode: DecodePool = DecodePool.model_validate({})
    checkpoints: Checkpoints = Checkpoints.model_validate({})

    def replicas(self, role: Role) -> int:
        pool = self.prefill if role == "prefill" else self.decode
        return pool.replicas if pool else 0


class ModelDeployment(Section):
    api_version: Literal["serving.cairn.dev/v1alpha1"]
    kind: Literal["ModelDeployment"]
    metadata: Metadata
    spec: ModelDeploymentSpec

    @property
    def served_name(self) -> str:
        return self.spec.model.served_name or self.metadata.name

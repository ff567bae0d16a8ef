"""`spec.model`: the weights, and the names that they are served under."""

import json
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, field_validator

from cairn_crds.checks import Check, matches, refuses
from cairn_crds.quantities import Duration
from cairn_crds.resource import DNS_NAME, ObjectName, OpenSection, SecretKeyRef, Section

SourceUrl = Annotated[
    str,
    Field(max_length=1024),
    matches(
        rf"hf://\w[\w.-]*/[\w.-]+|pvc://{DNS_NAME}(/[^\n]*)?|file:///[^\n]+|s3://[a-z0-9][-.a-z0-9]*(/[^\n]*)?"
        r"|oci://\w[-.:@/\w]*",
        "is not a source; write hf://OWNER/REPOSITORY, s3://BUCKET/PATH, oci://REGISTRY/IMAGE:TAG, pvc://CLAIM/PATH or "
        "file:///ABSOLUTE/PATH (a repository's file or quantisation goes in model.file)",
    ),
    refuses(r"(pvc|oci):.*/\.\.(/.*)?", "leaves its claim or image; write a path with no '..'"),
]
# The template is one argument of a command line, and Linux takes 128 KiB in one.
ChatTemplate = Annotated[
    str,
    Field(max_length=100_000),
    matches(r".*\{[{%].*", "is not a Jinja template; write the template's text, not its path or name"),
    Check(
        message="is over 130,000 bytes as UTF-8; shorten it",
        cel="size(bytes(self)) <= 130000",
        holds=lambda text: len(text.encode()) <= 130_000,
        exempts_stored=True,
    ),
]
ServedName = Annotated[str, Field(min_length=1, max_length=253)]
Task = Literal["generate", "embed", "rerank"]
# Every router reads chatTemplateKwargs with the catalog, twice a second.
_MAX_KWARGS_BYTES = 2**16


class Source(NamedTuple):
    scheme: str
    place: str
    """What follows the scheme."""


class Cache(Section):
    claim_name: ObjectName = Field(description="A PersistentVolumeClaim that every worker's node can mount.")


class SecretRef(Section):
    name: ObjectName = Field(description="The Secret's name, in this namespace.")


def _only_for(field: str, *schemes: str) -> Check:
    starts = tuple(f"{scheme}://" for scheme in schemes)
    return Check(
        field=field,
        message=f"is only for an {' or '.join(starts)} source; remove it",
        cel=" || ".join([f"!has(self.{field})", *(f"self.source.startsWith('{start}')" for start in starts)]),
        holds=lambda section: getattr(section, field) is None or section.source.startswith(starts),
    )


class Adapter(Section):
    name: ServedName = Field(description="The name that clients ask for, unique in the cluster.")
    source: Annotated[SourceUrl, refuses("oci:.*", "is an image, which a running worker cannot mount")] = Field(
        description="Where its adapter_config.json and weights are: an hf://, s3://, pvc:// or file:// source."
    )
    revision: str | None = Field(None, min_length=1, description="The branch, tag or commit of an hf:// source.")

    checks = (_only_for("revision", "hf"),)

    @property
    def location(self) -> Source:
        return Source(*self.source.split("://", 1))


class Model(Section):
    source: SourceUrl = Field(
        description="Where the weights are: hf://OWNER/REPOSITORY, s3://BUCKET/PATH, oci://REGISTRY/IMAGE:TAG, "
        "pvc://CLAIM/PATH or file:///PATH."
    )
    task: Task = Field("generate", description="generate, embed (/v1/embeddings) or rerank (/v1/rerank).")
    revision: str | None = Field(None, min_length=1, description="The branch, tag or commit of an hf:// source.")
    file: str | None = Field(
        None, min_length=1, description="For llamacpp, which GGUF: a file's name, or a quantisation like Q4_K_M."
    )
    projector: str | None = Field(
        None, min_length=1, description="For llamacpp, the mmproj file beside the model, with which it takes images."
    )
    served_name: ServedName | None = Field(
        None, description="The name that clients ask for, unique in the cluster. Default: metadata.name."
    )
    aliases: list[ServedName] = Field(
        default_factory=list, max_length=64, description="More names that clients may ask for, unique in the cluster."
    )
    adapters: Annotated[list[Adapter], Field(max_length=64)] | None = Field(
        None, description="For vllm, LoRA adapters. Once there is a list, even an empty one, changes restart no worker."
    )
    fallback: ServedName | None = Field(
        None, description="The model that answers while this one has no worker, for teams that may use both."
    )
    max_wait_for_worker: Duration = Field(
        "5m", description="The longest that a request waits while no worker is ready, but one is coming."
    )
    context_length: int | None = Field(None, ge=256, le=10**9, description="The most tokens in one conversation.")
    token_secret_ref: SecretKeyRef | None = Field(None, description="A Hugging Face token, for a gated model.")
    credentials_secret_ref: SecretRef | None = Field(
        None, description="For s3://, a Secret of variables such as AWS_ACCESS_KEY_ID. Only the download gets them."
    )
    cache: Cache | None = Field(None, description="Download the weights once, to a claim, before the workers start.")
    trust_remote_code: bool = Field(False, description="Run the Python code that comes with the model.")
    chat_template: ChatTemplate | None = Field(
        None,
        description="A Jinja chat template, in place of the model's own. Ignored for a model rendered in code.",
    )
    chat_template_kwargs: OpenSection | None = Field(
        None, description="Variables for the chat template. A request's own chat_template_kwargs override them."
    )

    checks = (
        _only_for("revision", "hf"),
        _only_for("cache", "hf", "s3"),
        Check(
            field="fallback",
            message="is not for an embedding model, since another's vectors cannot be compared with its own; remove it",
            cel="self.task != 'embed' || !has(self.fallback)",
            holds=lambda model: model.task != "embed" or model.fallback is None,
        ),
    )

    @field_validator("chat_template_kwargs")
    @classmethod
    def _is_small(cls, kwargs: OpenSection | None) -> OpenSection | None:
        size = len(json.dumps(kwargs.as_written(), ensure_ascii=False, default=str).encode()) if kwargs else 0
        if size > _MAX_KWARGS_BYTES:
            raise ValueError(f"is {size} bytes as JSON, over {_MAX_KWARGS_BYTES}; put long text in model.chatTemplate")
        return kwargs

    @property
    def location(self) -> Source:
        return Source(*self.source.split("://", 1))

    @property
    def downloads_in_each_pod(self) -> bool:
        """No engine reads every bucket, so Cairn fetches the weights before it starts."""
        return self.location.scheme == "s3" and not self.cache

    @property
    def generates(self) -> bool:
        return self.task == "generate"

    @property
    def template_kwargs(self) -> dict[str, Any]:
        return self.chat_template_kwargs.as_written() if self.chat_template_kwargs else {}

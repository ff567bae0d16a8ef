"""`status`: what the operator reports, and all that it remembers."""

from typing import Any, Literal, NamedTuple

from pydantic import ConfigDict, Field

from cairn_crds.resource import Section


class Problem(NamedTuple):
    """Something that is wrong, as a condition states it."""

    reason: str
    message: str


class _StatusSection(Section):
    # An older operator still reads what a newer one wrote.
    model_config = ConfigDict(extra="ignore", validate_by_name=True)


class Condition(_StatusSection):
    type: str = Field(description="Which condition it is, like Ready.")
    status: Literal["True", "False", "Unknown"] = Field(description="Whether it holds.")
    reason: str = Field(description="The cause, in one word.")
    message: str = Field(description="The cause, in plain words.")
    last_transition_time: str = Field(description="When the status last changed.")
    observed_generation: int = Field(0, description="The generation of the spec that this is about.")


class PoolStatus(_StatusSection):
    replicas: int = Field(0, description="Workers of all revisions, but for draining ones.")
    ready_replicas: int = Field(0, description="Those of them that are ready.")
    updated_replicas: int = Field(0, description="Those of them that run the spec's revision.")
    desired_replicas: int | None = Field(None, description="With autoscaling, the number that it has chosen.")
    selector: str = Field("", description="The label selector of their pods.")


class KernelStatus(_StatusSection):
    name: str = Field(description="The kernel, as engine.kernels names it.")
    workers: int = Field(description="The ready workers that run it. Each has checked it on its own GPUs.")


class ReasoningStatus(_StatusSection):
    message: str = Field(description="Which reasoning the model sees, in plain words.")
    earlier_calls: bool | None = Field(None, description="With tools declared, it sees that of earlier tool calls.")
    earlier_answers: bool | None = Field(None, description="With tools declared, it sees that of earlier answers.")
    current_loop: bool | None = Field(None, description="With tools declared, it sees that of the current tool loop.")
    switches: list[str] = Field(default_factory=list, description="What the router sets, like preserve_thinking=false.")


class AdapterStatus(_StatusSection):
    name: str = Field(description="Its served name.")
    path: str = Field("", description="Where the workers find it. Empty until it is there.")


class RevisionStatus(_StatusSection):
    revision: str = Field(description="A revision that has had a ready worker.")
    image: str = Field(description="Its workers' image.")
    model_commit: str = Field("", description="The commit that they loaded, if Cairn resolved a branch for them.")


class SideStatus(_StatusSection):
    revision: str = Field(description="The revision.")
    requests: int = Field(0, description="The requests that it has answered or failed since the canary began.")
    errors: int = Field(0, description="Those that it failed, even if another worker then answered.")
    mean_first_token_ms: int | None = Field(None, description="The mean time to first token of the others.")


class CanaryStatus(_StatusSection):
    stable: SideStatus = Field(description="The revision that served before.")
    canary: SideStatus = Field(description="The new revision.")
    time: str = Field(description="When these were counted.")


def _conditions(description: str) -> Any:
    by_type: dict[str, Any] = {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}
    return Field(default_factory=list, description=description, json_schema_extra=by_type)


class TeamStatus(_StatusSection):
    observed_generation: int = Field(0, description="The generation of the spec that this is about.")
    conditions: list[Condition] = _conditions("Ready: every value of the Secret is a key that the routers accept.")
    keys: int = Field(0, description="How many keys count.")


class Status(_StatusSection):
    observed_generation: int = Field(0, description="The generation of the spec that this is about.")
    conditions: list[Condition] = _conditions("Ready, ModelReady, Progressing and Degraded.")
    revision: str = Field("", description="The spec's revision: a digest of everything that restarts a worker.")
    serving_revisions: list[str] = Field(default_factory=list, description="The revisions that take traffic.")
    stable_revision: str = Field("", description="The newest revision that has answered as more than a canary.")
    served_names: list[str] = Field(default_factory=list, description="The names that this resource holds.")
    model_commit: str = Field("", description="The commit of model.revision that the spec's workers load.")
    reasoning: ReasoningStatus | None = Field(None, description="What a router's probe of the spec's revision found.")
    adapters: list[AdapterStatus] = Field(default_factory=list, description="The adapters whose names it holds.")
    canary: CanaryStatus | None = Field(None, description="While a canary serves, it beside the stable revision.")
    history: list[RevisionStatus] = Field(
        default_factory=list, description="What a rollback restores of the last ten revisions, the newest last."
    )
    kernels: list[KernelStatus] = Field(default_factory=list, description="Cairn's kernels that are in use.")
    prefill: PoolStatus | None = Field(None, description="The prefill pool.")
    decode: PoolStatus | None = Field(None, description="The decode pool.")

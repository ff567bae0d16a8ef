"""`spec.prefill` and `spec.decode`: how many workers there are, and what each is made of."""

from pydantic import Field

from cairn_crds.checks import Check
from cairn_crds.flags import Arguments
from cairn_crds.pod_template import PodTemplate
from cairn_crds.quantities import Duration
from cairn_crds.resource import Section

_CEL_PROCESSES = "((has(self.gpus) && self.gpus > 0 ? self.gpus : 1) * self.nodes)"
_CEL_DATA = "(has(p.data) ? p.data : 1)"


class Parallelism(Section):
    tensor: int | None = Field(None, ge=1, le=4096, description="Default: gpus, or what the others leave.")
    pipeline: int | None = Field(
        None, ge=1, le=4096, description="Default: nodes (1 with data), or what tensor leaves."
    )
    data: int | None = Field(
        None, ge=1, le=256, description="Ranks of data-parallel attention, each with its own KV cache."
    )
    expert: bool = Field(False, description="Spread a mixture's experts over the GPUs.")


class Autoscaling(Section):
    min_replicas: int = Field(1, ge=0, le=1000, description="With 0 for decode, an idle model has no workers at all.")
    max_replicas: int = Field(ge=1, le=1000, description="The most workers.")
    idle_timeout: Duration = Field("15m", description="How long after its last request a pool may go to 0.")

    checks = (
        Check(
            field="minReplicas",
            message="is above maxReplicas; lower it",
            cel="self.minReplicas <= self.maxReplicas",
            holds=lambda autoscaling: autoscaling.min_replicas <= autoscaling.max_replicas,
        ),
    )


class Pool(Section):
    replicas: int = Field(1, ge=0, le=1000, description="The number of workers. With autoscaling, the first number.")
    autoscaling: Autoscaling | None = Field(None, description="Let the number of workers follow the load.")
    gpus: int | None = Field(None, ge=0, le=64, description="GPUs for each pod. Default: 1, and 0 for llamacpp.")
    nodes: int = Field(1, ge=1, le=64, description="Pods in one worker, which start and stop together.")
    parallelism: Parallelism | None = Field(None, description="How one worker is split over its GPUs.")
    args: Arguments = Field(default_factory=list, description="More flags for this pool, after engine.args.")
    pod_template: PodTemplate | None = Field(None, description="Merged into this pool's pods, after spec.podTemplate.")

    checks = (
        Check(
            field="parallelism",
            message="must use every GPU of a worker; make tensor times pipeline times data equal to gpus times nodes",
            cel=f"!has(self.parallelism) || [self.parallelism].all(p, {_CEL_PROCESSES} % {_CEL_DATA} == 0 && "
            f"[{_CEL_PROCESSES} / {_CEL_DATA}].all(each, "
            "has(p.tensor) && has(p.pipeline) ? p.tensor * p.pipeline == each : "
            "each % (has(p.tensor) ? p.tensor : has(p.pipeline) ? p.pipeline : 1) == 0))",
            holds=lambda pool: pool.tensor and pool.tensor * pool.pipeline * pool.data == pool.processes,
        ),
        Check(
            field="parallelism",
            message="would put parts of two ranks on one node; make data a multiple or a divisor of nodes",
            cel="!has(self.parallelism) || !has(self.parallelism.data) || self.parallelism.data % self.nodes == 0"
            " || self.nodes % self.parallelism.data == 0",
            holds=lambda pool: pool.data % pool.nodes == 0 or pool.nodes % pool.data == 0,
        ),
    )

    @property
    def processes(self) -> int:
        """The engine's, in one worker: one for each GPU."""
        return (self.gpus or 1) * self.nodes

    @property
    def data(self) -> int:
        return (self.parallelism and self.parallelism.data) or 1

    @property
    def tensor(self) -> int:
        given = self.parallelism or Parallelism.default()
        return given.tensor or self.processes // self.data // (given.pipeline or (self.nodes if self.data == 1 else 1))

    @property
    def pipeline(self) -> int:
        given = self.parallelism or Parallelism.default()
        return given.pipeline or self.processes // self.data // self.tensor

    @property
    def expert(self) -> bool:
        return bool(self.parallelism and self.parallelism.expert)


def cel_has_one_stage(pool: str) -> str:
    """That `Pool.pipeline` is 1."""
    processes = _CEL_PROCESSES.replace("self", pool)
    return (
        f"(!has({pool}.parallelism) ? {pool}.nodes == 1 : [{pool}.parallelism].all(p, has(p.pipeline) ? p.pipeline == 1"
        f" : has(p.tensor) ? p.tensor * {_CEL_DATA} == {processes} : {pool}.nodes == 1 || {_CEL_DATA} > 1))"
    )


def cel_rank_gpus(pool: str) -> str:
    """`Pool.processes // Pool.data`."""
    data = f"(has({pool}.parallelism) && has({pool}.parallelism.data) ? {pool}.parallelism.data : 1)"
    return f"{_CEL_PROCESSES.replace('self', pool)} / {data}"


class PrefillPool(Pool):
    min_tokens: int = Field(
        1024,
        ge=1,
        le=10**9,
        description="A turn with this many tokens to compute goes through the pool. For sglang, all do.",
    )

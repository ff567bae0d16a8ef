"""`spec.prefill` and `spec.decode`: how many workers there are, and what each is made of."""

from pydantic import Field

from cairn_crds.checks import Check
from cairn_crds.engine import Arguments
from cairn_crds.pod_template import PodTemplate
from cairn_crds.resource import Section


class Parallelism(Section):
    tensor: int | None = Field(None, ge=1, le=4096, description="Default: gpus, or what pipeline leaves.")
    pipeline: int | None = Field(None, ge=1, le=4096, description="Default: nodes, or what tensor leaves.")
    expert: bool = Field(False, description="Spread a mixture's experts over the GPUs.")


class Pool(Section):
    replicas: int = Field(1, ge=0, le=1000, description="The number of workers.")
    gpus: int | None = Field(None, ge=0, le=64, description="GPUs for each pod. Default: 1 for vllm, 0 for llamacpp.")
    nodes: int = Field(1, ge=1, le=64, description="Pods in one worker. Above 1, for vllm, they form a Ray cluster.")
    parallelism: Parallelism | None = Field(None, description="For vllm, how one worker is split over its GPUs.")
    args: Arguments = Field(default_factory=list, description="More flags for this pool, after engine.args.")
    pod_template: PodTemplate | None = Field(None, description="Merged into this pool's pods, after spec.podTemplate.")

    checks = (
        Check(
            field="parallelism",
            message="must use every GPU of a worker; make tensor times pipeline equal to gpus times nodes",
            cel="!has(self.parallelism) || [self.parallelism].all(p, "
            "[(has(self.gpus) && self.gpus > 0 ? self.gpus : 1) * self.nodes].all(ranks, "
            "has(p.tensor) && has(p.pipeline) ? p.tensor * p.pipeline == ranks : "
            "ranks % (has(p.tensor) ? p.tensor : has(p.pipeline) ? p.pipeline : 1) == 0))",
            holds=lambda pool: pool.tensor * pool.pipeline == pool.ranks,
        ),
    )

    @property
    def ranks(self) -> int:
        """The engine's processes in one worker."""
        return (self.gpus or 1) * self.nodes

    @property
    def tensor(self) -> int:
        given = self.parallelism or Parallelism.default()
        return given.tensor or self.ranks // (given.pipeline or self.nodes)

    @property
    def pipeline(self) -> int:
        given = self.parallelism or Parallelism.default()
        return given.pipeline or self.ranks // self.tensor


class PrefillPool(Pool):
    min_tokens: int = Field(
        1024, ge=1, le=10**9, description="A turn with this many tokens to compute goes through the pool."
    )

"""`podTemplate`: what the user adds to a worker's pod."""

from typing import Annotated

from pydantic import Field

from cairn_crds.checks import Check
from cairn_crds.resource import Label, OpenSection, Section

WORKER_CONTAINER = "worker"

_BY_POOL = Check(message="is set by Cairn; set the pool's gpus instead", cel="false", holds=lambda _: False)
_Items = list[OpenSection]


class Amounts(OpenSection):
    gpus: Annotated[int, _BY_POOL] | None = Field(None, alias="nvidia.com/gpu", description="Refused: set gpus.")


class Resources(Section):
    requests: Amounts | None = Field(None, description="What the container is sure of.")
    limits: Amounts | None = Field(None, description="The most that it may use.")
    claims: _Items | None = Field(None, description="The pod's resource claims that it uses.")


class Container(OpenSection):
    name: Label = Field(description=f"`{WORKER_CONTAINER}` for the engine's container. Any other adds a container.")
    image: str | None = Field(None, description="The image of an added container.")
    command: list[str] | None = Field(None, description="The command of an added container.")
    args: list[str] | None = Field(None, description="The arguments of an added container.")
    resources: Resources | None = Field(None, description="Its CPU, memory and other devices.")
    env: _Items | None = Field(None, description="Merged by name.")
    volume_mounts: _Items | None = Field(None, description="Merged by mountPath.")
    ports: _Items | None = Field(None, description="Merged by containerPort.")

    checks = (
        Check(
            field="name",
            message=f"must be {WORKER_CONTAINER} for the engine's container; any other container needs an image",
            cel=f"self.name == '{WORKER_CONTAINER}' || has(self.image)",
            holds=lambda container: container.name == WORKER_CONTAINER or container.image is not None,
        ),
        Check(
            field="name",
            message=f"is {WORKER_CONTAINER}, whose image and command are Cairn's; set engine.image or engine.args",
            cel=f"self.name != '{WORKER_CONTAINER}' || !(has(self.image) || has(self.command) || has(self.args))",
            holds=lambda c: c.name != WORKER_CONTAINER or (c.image, c.command, c.args) == (None, None, None),
        ),
    )


class PodSpec(OpenSection):
    containers: list[Container] = Field(default_factory=list, max_length=16, description="Merged by name.")
    volumes: _Items | None = Field(None, description="Merged by name.")
    tolerations: _Items | None = Field(None, description="Merged by key.")


class PodMetadata(Section):
    labels: dict[str, str] = Field(default_factory=dict, description="More labels.")
    annotations: dict[str, str] = Field(default_factory=dict, description="More annotations.")


class PodTemplate(Section):
    metadata: PodMetadata | None = Field(None, description="The pod's labels and annotations.")
    spec: PodSpec | None = Field(None, description="Any part of a pod's spec.")

"""What the chart decides for all ModelDeployments."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.metadata import version

_VERSION = version("cairn-serving")


@dataclass(frozen=True)
class Installation:
    """The defaults are the chart's, for a release in the namespace `cairn`."""

    namespace: str = "cairn"
    worker_image: str = f"localhost/cairn-ENGINE:{_VERSION}"
    """ENGINE stands for `spec.engine.type`. No image's own name has capitals."""
    image_pull_policy: str = "IfNotPresent"
    control_plane_image: str = f"localhost/cairn-control-plane:{_VERSION}"
    router_url: str = "http://cairn.cairn.svc"
    worker_digests: Mapping[str, str] = field(default_factory=dict)
    """By engine. They do not apply to a `worker_image` that names one image."""
    pinned_image: str = ""
    """The engine's image, for a revision that has run before."""

    def image(self, engine: str) -> str:
        image = self.worker_image.replace("-ENGINE:", f"-{engine}:")
        digest = image != self.worker_image and self.worker_digests.get(engine)
        return f"{image}@{digest}" if digest else image

    @property
    def downloader_image(self) -> str:
        """The llama.cpp image downloads any engine's weights, because it is small and has the downloader."""
        return self.image("llamacpp")

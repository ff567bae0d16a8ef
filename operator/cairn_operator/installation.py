"""What the chart decides for all ModelDeployments."""

from dataclasses import dataclass
from importlib.metadata import version

_VERSION = version("cairn-serving")


@dataclass(frozen=True)
class Installation:
    """The defaults are the chart's, for a release in the namespace `cairn`."""

    namespace: str = "cairn"
    llamacpp_image: str = f"localhost/cairn-llamacpp:{_VERSION}"
    vllm_image: str = f"localhost/cairn-vllm:{_VERSION}"
    image_pull_policy: str = "IfNotPresent"
    control_plane_image: str = f"localhost/cairn-control-plane:{_VERSION}"
    router_url: str = "http://cairn.cairn.svc"

    def image(self, engine: str) -> str:
        return self.vllm_image if engine == "vllm" else self.llamacpp_image

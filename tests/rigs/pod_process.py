"""What the operator puts in a worker's pod, as a command for this machine."""

import re

from cairn_engines.wire import TOKEN_VARIABLE
from cairn_operator.installation import Installation
from cairn_operator.naming import FILE
from cairn_operator.worker_pod import worker_pod

TOKEN = "worker-token"


def pod_process(deployment, role, token=TOKEN, files_dir=None):
    """The container's command and the engine's variables, filled in as the kubelet does. Its files go to a folder."""
    pod = worker_pod(deployment, role, Installation())
    container = pod["spec"]["containers"][0]
    given = {"$": "$", "(CAIRN_POD_IP)": "127.0.0.1", f"({TOKEN_VARIABLE})": token, "(CAIRN_POD_INDEX)": "0"}

    def filled(text):
        text = re.sub(r"\$(\$|\(\w+\))", lambda found: given[found[1]], text)
        return text.replace("=/etc/cairn/", f"={files_dir}/") if files_dir else text

    for name, text in pod["metadata"]["annotations"].items():
        if files_dir and name.startswith(FILE):
            (files_dir / name.removeprefix(FILE)).write_text(text)
    own = (one for one in container["env"] if one["name"].startswith(("VLLM_", "SGLANG_")))
    return list(map(filled, container["command"])), {one["name"]: filled(one["value"]) for one in own}

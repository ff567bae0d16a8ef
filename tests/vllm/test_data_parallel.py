"""Two real data-parallel ranks behind one address, and so with two API processes."""

import signal
import subprocess
import sys
from urllib.parse import urlsplit

from cairn_crds.model_deployment import ModelDeployment
from cairn_engines.registry import runtime_of
from tests.rigs.agent import sdk, words
from tests.rigs.services import eventually
from tests.rigs.vllm.servers import STARTUP_S, UNIT, route_over, server_of, small_cache_manifest


def talk(router, messages):
    """Returns the worker, the cause and the tokens waited for."""
    messages.append({"role": "user", "content": words(300)})
    raw = sdk(router.url).chat.completions.with_raw_response.create(model="scripted", messages=messages, max_tokens=1)
    usage = raw.parse().usage
    messages.append({"role": "assistant", "content": raw.parse().choices[0].message.content})
    waited = usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens
    return raw.headers["x-cairn-worker"], raw.headers["x-cairn-cache"], waited


def outlasts_a_reply(deployment, server, router):
    """What a pod runs before its engine gets SIGTERM."""
    script = runtime_of(deployment.spec).before_stop(deployment.spec, "decode", urlsplit(server.url).port)
    asked = {"model": "scripted", "prompt": "Hello", "max_tokens": 500, "stream": True}
    with sdk(router.url).completions.create(**asked, extra_body={"ignore_eos": True}):
        eventually(lambda: server.metric("num_requests_running"))
        subprocess.run([sys.executable, "-ISc", script], env={"VLLM_HOST_IP": "127.0.0.1"}, check=True)
        return server.metric("generation_tokens_total") >= 500 and not server.metric("num_requests_running")


def test_conversations_spread_over_the_ranks_and_stay_and_a_restart_is_noticed():
    resource = small_cache_manifest(16_384)
    resource["spec"]["decode"] |= {"gpus": 2, "parallelism": {"data": 2}}
    deployment, conversations = ModelDeployment.model_validate(resource), [[] for _ in range(4)]
    with server_of(deployment, "decode") as server:
        server.service.wait_for("/health", STARTUP_S)
        with route_over([server]) as router:
            ranks = [f"{server.url[7:]}#{rank}" for rank in (0, 1)]
            assert [worker["name"] for worker in router.workers()] == ranks
            homes = [talk(router, messages)[0] for messages in conversations]
            assert sorted(homes) == sorted(2 * ranks)
            for _ in range(2):
                for home, messages in zip(homes, conversations, strict=True):
                    worker, _, waited = talk(router, messages)
                    assert (worker, waited < 340 + UNIT) == (home, True)
            assert all(server.metric("prompt_tokens_total", f'engine="{rank}"') > 3000 for rank in (0, 1))

            assert outlasts_a_reply(deployment, server, router)

            server.signal(signal.SIGKILL)
            with server_of(deployment, "decode", port=urlsplit(server.url).port) as again:
                again.service.wait_for("/health", STARTUP_S)
                eventually(lambda: all(worker["ready"] for worker in router.workers()))
                assert talk(router, conversations[0])[1] == "worker-lost"

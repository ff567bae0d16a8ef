import asyncio
import os

import pytest
import rattler
import requests

from tests.rigs.agent import Agent
from tests.rigs.script import REASONING_TOKENS
from tests.rigs.services import cairn_up, key_of, manifest, team
from tests.rigs.templates import CACHE

VERSION = "9.0"


@pytest.fixture
def valkey_for_redis(tmp_path, monkeypatch):
    async def install():
        records = await rattler.solve(
            ["conda-forge"], [f"valkey-server {VERSION}.*"], virtual_packages=rattler.VirtualPackage.detect()
        )
        await rattler.install(records, prefix, show_progress=False)

    prefix = CACHE / f"valkey-{VERSION}"
    if not (server := prefix / "bin/valkey-server").exists():
        asyncio.run(install())
    (tmp_path / "redis-server").symlink_to(server)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)


@pytest.mark.slow
def test_valkey_keeps_conversations_replies_quotas_and_usage(valkey_for_redis):
    key = {"authorization": f"Bearer {key_of('a')}"}
    with cairn_up(manifest(), *team("a", key_of("a"), requestsPerMinute=2)) as up:
        assert up.redis().info("server")["valkey_version"].startswith(VERSION)
        agent = Agent(up.url, headers=key)
        first = agent.say(call=True)
        agent.messages[-1] = {name: agent.messages[-1][name] for name in ("role", "tool_calls")}
        step = agent.give_result()
        assert (step.worker, step.cause) == (first.worker, "hit")
        assert step.prompt_tokens > first.prompt_tokens + REASONING_TOKENS
        assert up.redis().exists("cairn:v1:quota:a")
        assert [row["requests"] for row in requests.get(f"{up.url}/admin/usage", headers=key).json()] == [2]
        assert "Redis refuses" not in up.output

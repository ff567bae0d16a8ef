"""A catalog that this release cannot wholly read, as a newer operator may write one."""

import json

import pytest

from cairn_store.catalog import Catalog, Deployment, TeamEntry, WorkerEntry, read_catalog
from cairn_store.connection import Connection
from cairn_store.templates import template_key

WORKER = {"name": "w", "url": "http://w", "role": "decode", "revision": "r", "kind": "vllm"}
GOOD = {"model": "good", "token": "t", "workers": [WORKER, WORKER | {"name": "new", "role": "a role to come"}]}


@pytest.fixture
async def read(redis_url):
    connection = Connection(redis_url)

    async def published(text):
        await connection.redis.set("cairn:v1:catalog", text)
        return (await read_catalog(connection))[0]

    yield published
    await connection.close()


async def test_only_the_entries_that_cannot_be_read_are_left_out(read, caplog):
    odd = GOOD | {"model": "odd", "rules": {"history": "a policy to come"}}
    catalog = await read(json.dumps({"deployments": [odd, GOOD], "teams": [{"name": "a"}, {"name": "b", "limits": 1}]}))
    assert catalog == Catalog((Deployment("good", (WorkerEntry(**WORKER),), "t"),), (TeamEntry("a"),))
    assert "odd is left out" in caplog.text


@pytest.mark.parametrize("text", ["{", "[]", '{"deployments": [1]}', "[" * 100_000])
async def test_one_that_cannot_be_read_at_all_counts_as_missing(read, text):
    assert await read(text) is None


def test_a_names_next_owner_inherits_nothing_that_was_found_under_it():
    former, next_ = Deployment("m", (), "one namespace's token"), Deployment("m", (), "another's")
    assert former.id != next_.id
    assert former.token not in former.id
    assert template_key(former, "r") != template_key(next_, "r")

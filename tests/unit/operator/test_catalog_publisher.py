import asyncio
import time
from types import SimpleNamespace
from unittest.mock import AsyncMock

import msgspec
import pytest

from cairn_operator.catalog_publisher import CatalogPublisher, NoRoom, ObjectKey
from cairn_prompt.policy import Rules
from cairn_store.catalog import Catalog, Deployment, WorkerEntry, decode_catalog


@pytest.mark.parametrize(("owner", "token"), [("a", "token"), ("b", None)])
async def test_an_entry_is_carried_over_only_while_its_namespace_owns_the_name(owner, token):
    key, publisher = ObjectKey("a", "m"), CatalogPublisher(None, SimpleNamespace(by_name={"x": owner}))
    publisher.start_over({key: ["x"]})
    publisher.carry_over(key)
    publisher._take_from(Catalog((Deployment("x", (), "token"),)))
    assert publisher.token(key) == token


async def test_without_redis_routers_keep_the_entry_of_a_resource_that_cannot_be_planned():
    key, publisher = ObjectKey("a", "m"), CatalogPublisher(None, SimpleNamespace(by_name={"x": "a"}))
    publisher.start_over({key: ["x"]})
    publisher._teams, publisher.renewed_at = (), time.monotonic()
    publisher.carry_over(key)
    kept, deleted = Deployment("x", (), "token"), Deployment("y", (), "token")
    assert decode_catalog(msgspec.json.encode(publisher.catalog)).completed_from([kept, deleted]) == Catalog((kept,))


async def test_an_entry_that_is_read_back_late_gets_the_workers_that_were_seen_meanwhile():
    key, publisher = ObjectKey("a", "m"), CatalogPublisher(None, SimpleNamespace(by_name={"x": "a"}))
    publisher.start_over({key: ["x"]})
    publisher._publish = AsyncMock(return_value=False)
    await publisher.put_workers(key, ())
    publisher._take_from(Catalog((Deployment("x", (WorkerEntry("a/gone", "http://old", "decode", "r", "vllm"),), ""),)))
    assert [entry.workers for entry in publisher._joined().deployments] == [()]


async def test_a_namespace_has_a_bounded_share_of_the_catalog_and_takes_no_other_ones():
    publisher, large = CatalogPublisher(None, None), {"a": "x" * 65_000}
    for number in [*range(16), 0]:
        publisher.reserve_room(ObjectKey("a", str(number)), large)
    with pytest.raises(NoRoom, match="chatTemplateKwargs"):
        publisher.reserve_room(ObjectKey("a", "more"), large)
    publisher.reserve_room(ObjectKey("b", "more"), large)

    # A smaller spec may never get as far as the catalog.
    publisher.reserve_room(ObjectKey("a", "0"), {"small": True})
    with pytest.raises(NoRoom):
        publisher.reserve_room(ObjectKey("a", "more"), large)
    publisher._tell_routers = AsyncMock()
    await publisher.put(ObjectKey("a", "0"), Deployment("x", (), "", rules=Rules(template_kwargs={"small": True})))
    publisher.reserve_room(ObjectKey("a", "more"), large)


def test_entries_that_are_carried_over_count_against_the_share():
    names = {ObjectKey("a", name): [name] for name in map(str, range(20))}
    rules = Rules(template_kwargs={"a": "x" * 65_000})
    publisher = CatalogPublisher(None, SimpleNamespace(by_name={key.name: "a" for key in names}))
    publisher.start_over(names)
    for key in names:
        publisher.carry_over(key)
    publisher._take_from(Catalog(tuple(Deployment(key.name, (), "", rules=rules) for key in names)))
    assert len(publisher._joined().deployments) == 16


async def test_passes_that_wait_share_the_next_write_and_none_relies_on_an_earlier_one():
    publisher, written = CatalogPublisher(None, SimpleNamespace(by_name={"x": "b"})), []
    publisher.renewed_at = time.monotonic()
    publisher._complete.set()

    async def write(_):
        written.append(len(publisher._joined().deployments))
        await asyncio.sleep(0)

    publisher._write = write
    flood = [publisher.put(ObjectKey("a", str(number)), None) for number in range(500)]
    await asyncio.gather(*flood, publisher.put(ObjectKey("b", "m"), Deployment("x", (), "")))
    assert written == [0, 1]

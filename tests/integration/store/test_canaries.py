from cairn_store.canaries import Tally, add_tallies, read_tally
from cairn_store.catalog import Canary, Deployment
from cairn_store.connection import Connection


async def test_a_name_keeps_one_record_of_its_newest_comparison(redis_url):
    connection, model, served = Connection(redis_url), Deployment("m", (), "token"), Tally(1, 0, 0.5)
    await connection.redis.flushdb()
    old, new = Canary("b", "a", 10), Canary("c", "a", 10)
    await add_tallies(connection, model, old, {"a": served}, 1)
    assert await read_tally(connection, model, new, "a") == Tally()

    await add_tallies(connection, model, new, {"a": served, "c": Tally(1, 1), "a candidate": served}, 3)
    await add_tallies(connection, model, old, {"a": served}, 2)
    await add_tallies(connection, model, new, {"a": served}, 2.5)
    found = [await read_tally(connection, model, new, revision) for revision in ("a", "c", "a candidate")]
    assert found == [Tally(2, 0, 1), Tally(1, 1), Tally()]
    assert await read_tally(connection, Deployment("m", (), "its next owner's"), new, "a") == Tally()
    assert await connection.redis.dbsize() == 1
    await connection.close()

from types import SimpleNamespace

import pytest

from cairn_router.fleet import catalog_sources
from cairn_store.catalog import Catalog, TeamEntry

OLD, NEW = Catalog((), (TeamEntry("revoked"),)), Catalog(())


@pytest.mark.parametrize(
    ("rounds", "adopted"),
    [
        ([(None, False, NEW), (OLD, False, None), (NEW, True, None)], [NEW]),
        ([(None, False, NEW), (OLD, True, NEW), (OLD, True, None)], [NEW]),
        ([(NEW, True, None), (OLD, False, None)], [NEW]),
        ([(OLD, True, None), (OLD, False, NEW), (OLD, False, None)], [OLD, NEW]),
        ([(OLD, False, None), (NEW, False, None)], [OLD, NEW]),
    ],
    ids=[
        "Redis returns",
        "it returns at once",
        "a replica takes over",
        "Redis takes no writes",
        "the last release's operator",
    ],
)
async def test_a_catalog_never_goes_back(monkeypatch, rounds, adopted):
    """A round has what Redis holds, whether that is confirmed, and the operators' answer."""
    rounds, seen, fleet = [None, *rounds], [], SimpleNamespace(catalog=None, deployments=())

    async def read(_):
        del rounds[0]
        return rounds[0][:2]

    async def ask(_):
        return rounds[0][2]

    def adopt(catalog):
        fleet.catalog = catalog
        seen.append(catalog)

    fleet.adopt = adopt
    monkeypatch.setattr(catalog_sources, "read_catalog", read)
    monkeypatch.setattr(catalog_sources, "_POLL_S", 0)
    with pytest.raises(IndexError):
        await catalog_sources.follow_catalog(fleet, None, None, SimpleNamespace(catalog=ask))
    assert seen == adopted

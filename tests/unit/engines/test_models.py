import asyncio
from unittest.mock import DEFAULT, AsyncMock, Mock

import msgspec
import pytest

from cairn_engines.client import ServerError
from cairn_engines.models import ModelCheck, listed_models


def listing(*models):
    return Mock(read=AsyncMock(return_value=msgspec.json.encode({"data": models})))


@pytest.mark.parametrize("field", ["id", "owned_by"])
async def test_a_server_cannot_have_a_router_keep_a_long_text(field):
    with pytest.raises(msgspec.ValidationError, match=field):
        await listed_models(listing({"id": "m", field: "a" * 1001}))


async def test_a_confirmation_holds_only_for_its_own_model():
    check = ModelCheck(listing({"id": "m"}))
    await check.confirm("m")
    with pytest.raises(ServerError, match="no longer serves other"):
        await check.confirm("other")


async def test_the_choices_of_one_request_ask_once():
    async def slowly(_):
        await asyncio.sleep(0.01)
        return DEFAULT

    client = listing({"id": "m"})
    client.read.side_effect = slowly
    await asyncio.gather(*map(ModelCheck(client).confirm, "mmmm"))
    assert client.read.await_count == 1

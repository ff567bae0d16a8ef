import asyncio

from msgspec.structs import replace

from cairn_engines.adapter import EngineRequest
from cairn_engines.exact_turns import ExactTurns
from cairn_engines.tokens import Tokens
from cairn_engines.wire import CHAT_PATH, Plan
from cairn_prompt.fingerprint import Fingerprint
from cairn_prompt.prefixes import Prefix
from cairn_prompt.splices import Sampled, Splice
from cairn_store.catalog import read_catalog
from cairn_store.conversations import Conversation, Conversations, TurnStart, WorkerOption
from cairn_store.slot_leases import SlotLease, SlotLeases
from cairn_store.token_records import CachedPrefix, TokenRecord


async def test_a_call_can_be_cancelled_at_any_moment(connection):
    for steps in range(30):
        call = asyncio.create_task(read_catalog(connection))
        for _ in range(steps):
            await asyncio.sleep(0)
        if call.cancel():
            await asyncio.wait([call])
            assert call.cancelled()


async def test_a_conversation_gets_its_own_seat_its_parents_or_the_one_idle_longest(connection):
    leases = SlotLeases(connection, "worker")

    async def sit(conversation, parent=None, lease_s=0, is_job=False):
        return await leases.take(conversation, parent, slots=2, lease_s=lease_s, is_job=is_job)

    assert [await sit("a"), await sit("b"), await sit("a")] == [
        SlotLease(0, False, True),
        SlotLease(1, False, True),
        SlotLease(0, True, True),
    ]
    assert await sit("branch", parent="a", lease_s=60) == SlotLease(0, True, True)
    assert await sit("c", lease_s=60) == SlotLease(1, False, True)
    assert await sit("d") is None
    await leases.lease(SlotLease(0, True, True), 0)
    assert await sit("c", is_job=True) is None, "a job whose turn has come unseats nobody"
    assert await sit("c", lease_s=60) == SlotLease(0, False, True), "its own is still leased"
    await leases.lease(SlotLease(0, True, True), 0)
    assert await sit("e", lease_s=60, is_job=True) == SlotLease(0, False, True)
    assert [await sit("e"), await sit("f")] == [SlotLease(0, True, granted=False), None]


async def test_a_record_comes_back_as_it_was_saved(connection):
    record = Conversation("c", "w", "tip", "boot", "a b", tokens=2**31, size=7, aside_until=1_800_000_000.25)
    await Conversations(connection).save("team", record, ["tip"], 60)
    assert await Conversations(connection).find(["tip"]) == ("tip", record)


async def test_a_record_has_what_was_noted_since_its_turn_and_nothing_from_before(connection):
    async def stored():
        return (await conversations.find(["name"]))[1]

    conversations, seen = Conversations(connection), Fingerprint("", (), ("s",), ("m",), {0: "t"})
    record = Conversation("noted", "w", "tip", "boot", asked="asked", seen=seen, tokens=9, held_tokens=7)
    await conversations.save("team", record, ["name"], 60)
    moved, stripped = replace(record, worker="v", boot="other", helpers="w"), replace(seen, thoughts={})
    assert await conversations.note_move(moved)
    await conversations.end_ahead(moved, stripped, tokens=8, computed=3)
    assert await conversations.note_ahead(moved, 5)
    noted = replace(moved, seen=stripped, tokens=8, held_tokens=8, ahead_tokens=3, ahead=5)
    assert await stored() == noted

    await conversations.begin(
        TurnStart(id="noted", team="team", request="req", options=[WorkerOption("u", 0, 1)], live_s=60, ttl_s=60)
    )
    assert await stored() == replace(noted, tip="req", asked="", ahead=None)
    await conversations.save("team", record, ["name"], 60)
    assert await stored() == record


async def test_no_token_of_any_reply_is_stored_once_text_may_not_be_kept(connection):
    await Conversations(connection).save("team", Conversation("c", "w", "tip"), [], 60)
    turns, marks = ExactTurns(connection), [CachedPrefix("w", Prefix.of([1]))]
    record = TokenRecord(marks, [Splice(0, Prefix.of([1]), [2, 3])], Sampled.of([1], [4]))
    for may_keep_text, stored in ((True, record), (False, TokenRecord(marks))):
        request = EngineRequest(CHAT_PATH, {}, Plan("team", "c"), may_keep_text=may_keep_text)
        await turns.record(request, TokenRecord(marks, record.splices), Tokens.of([1]), [4])
        assert (await turns.read("c")).record == stored

from hypothesis import given
from hypothesis import strategies as st

from cairn_worker import sse

PAYLOADS = st.lists(st.sampled_from([b"{}", b'{"a":"data: {}"}', b'{"a":{"b":1}}', sse.DONE]), max_size=5)


class Reads:
    def __init__(self, reads):
        self._reads = reads

    async def feed(self, take):
        for received in filter(None, self._reads):
            take(received)


async def payloads_of(reads):
    taken = []
    await sse.Events(Reads(reads)).feed(taken.extend)
    return taken


@given(PAYLOADS, st.data())
async def test_payloads_are_the_same_however_they_are_framed_and_cut(payloads, data):
    frames = st.sampled_from([b"data: %b\n\n", b"data:%b\r\n\r\n", b"data:  %b \n\n", b": hi\n\ndata: %b\n\n"])
    events = [data.draw(frames) % payload for payload in payloads]
    text = b"".join(events)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=4)))
    assert await payloads_of(events) == payloads
    assert (
        await payloads_of([text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]) == payloads
    )


async def test_the_end_of_a_line_is_not_taken_for_an_event():
    assert await payloads_of([b'data: {"a":"', b'data: {"}\n\n']) == [b'{"a":"data: {"}']


@given(PAYLOADS)
def test_a_batch_is_written_as_its_events_are(payloads):
    assert sse.events(payloads) == b"".join(map(sse.event, payloads))

from cairn_store.fleeting import Fleeting


def test_a_value_is_given_once_and_only_in_its_time():
    kept = Fleeting()
    for now, key in enumerate("abc"):
        kept.put(key, key.upper(), now, seconds=1.5)
    assert [kept.take("b", 2), kept.take("b", 2), kept.take("c", 3.5)] == ["B", None, None]
    assert kept.take("a", 0) is None, "later values have cleared it away"

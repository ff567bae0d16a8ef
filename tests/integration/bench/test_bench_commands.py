"""The benchmarks of the router run to their end. How fast anything is, is not judged here."""

import json
import subprocess

import pytest

from tests.rigs.services import CAIRN


def bench(*arguments):
    command = [*CAIRN, "bench", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def test_on_an_idle_fleet_the_real_placement_reaches_the_ceiling_and_spreads_the_work(tmp_path):
    turns = [{"t": 20 * turn, "in": 6400 * turn, "out": 50, "hash_ids": list(range(100 * turn))} for turn in (1, 2, 3)]
    (tmp_path / "agent.jsonl").write_text(json.dumps({"block_size": 64, "system_tokens": 640, "requests": turns}))
    flags = "--workers 4 --routers 2 --copies 16 --window 120 --load 0.05"
    report = bench("trace", tmp_path / "agent.jsonl", *flags.split(), "--plot", tmp_path / "plot.png")
    assert report["runs"]["round robin"]["reuse"] < report["ceiling"] == 0.5
    assert report["runs"]["Cairn"]["reuse"] == 0.5
    assert report["runs"]["Cairn"]["work_balance"] <= 1.25
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_placement_is_timed_for_each_kind_of_turn():
    report = bench("placement", "--workers", 20, "--routers", 2)
    assert [one["turn"] for one in report["placing"]] == ["new", "stays home", "may move"]
    assert report["sharing"][0]["redis_bytes_per_s"] > 0


@pytest.mark.slow
def test_a_conversation_of_100_turns_takes_under_20_kb_in_redis():
    report = bench("router", "--rounds", 1, "--streams", 20)
    assert 0 < report["redis_bytes"] < 20_000
    assert len(report["costs"]) == 10


@pytest.mark.slow
def test_workers_that_run_out_of_time_before_memory_are_added_by_day_and_removed_by_night(tmp_path):
    lines = ({"timestamp": n, "input_length": 512, "output_length": 1, "hash_ids": [n]} for n in range(1500))
    (tmp_path / "chat.jsonl").write_text("\n".join(map(json.dumps, lines)))
    report = bench("autoscaling", tmp_path / "chat.jsonl", "--workers", 4, "--copies", 1)

    def size_at(hour):
        return [size for time_s, size in report["sizes"] if time_s < hour * 3600][-1]

    assert size_at(12) >= 4 > max(size_at(2), size_at(24))
    assert report["autoscaled"]["worker_hours"] < report["at_peak"]["worker_hours"]

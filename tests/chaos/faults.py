"""The faults. Each breaks one part of a stack, and returns once that part runs again."""

import resource
import time
from contextlib import suppress

import requests

from tests.rigs.services import eventually

# The end of a snapshot is recurrent state, with nothing in it that the engine could find amiss.
_STATE_BYTES = 8192


def killed(cluster, part, chance):
    part.kill()
    time.sleep(chance.uniform(0, 1))
    part.start()
    eventually(part.listens, 180)


def drained(cluster, part, chance):
    """With so short a notice that streams are left."""
    entry = cluster.entries[part.name]
    cluster.drain(part.name)
    killed(cluster, part, chance)
    cluster.entries[part.name] = entry


def frozen_briefly(cluster, part, chance):
    with part.frozen():
        time.sleep(chance.uniform(0.5, 4))


def frozen_until_given_up(cluster, part, chance):
    """A thaw would end a hang that the routers had failed to end."""

    def given_up():
        with suppress(requests.RequestException, KeyError):
            names = ("cairn_worker_ready", "cairn_worker_active_requests", "cairn_worker_queued_requests")
            return not any(router.gauges(name)[part.name] for router in cluster.routers for name in names)

    with part.frozen():
        eventually(given_up, 120, every_s=0.5)


def disk_full(cluster, part, chance):
    unlimited = part.process.rlimit(resource.RLIMIT_FSIZE)
    part.process.rlimit(resource.RLIMIT_FSIZE, (chance.randrange(100_000), unlimited[1]))
    time.sleep(chance.uniform(1, 3))
    part.process.rlimit(resource.RLIMIT_FSIZE, unlimited)


def snapshots_corrupted(cluster, part, chance):
    """The newest ones are cut short, zeroed, or given another's state."""
    found = {}
    for path in (cluster.folder / "snapshots" / part.name).glob("*.snapshot"):
        with suppress(FileNotFoundError):
            found[path] = path.stat().st_mtime
    other = b""
    for path in sorted(found, key=found.get)[-30:]:
        with suppress(FileNotFoundError), path.open("r+b") as file:
            sound = file.read()
            file.seek(max(0, len(sound) - _STATE_BYTES))
            file.write(chance.choice([b"", bytes(_STATE_BYTES), other[-_STATE_BYTES:]]))
            file.truncate()
            other = sound
    time.sleep(1)


def redis_emptied(cluster, part, chance):
    cluster.client.flushall()
    time.sleep(1)


OF_KIND = {
    "decode": (killed, frozen_briefly, frozen_until_given_up, disk_full, snapshots_corrupted),
    "prefill": (killed, frozen_briefly, frozen_until_given_up, disk_full, snapshots_corrupted),
    "router": (killed, frozen_briefly),
    "redis": (killed, frozen_briefly, redis_emptied),
}

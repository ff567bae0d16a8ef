"""This machine, as `cairn up` would use it."""

import os
import shutil
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import click

from cairn_cli.doctor.fit import ModelFiles
from cairn_cli.doctor.needs import Needs, judge_drivers
from cairn_cli.doctor.programs import output_of
from cairn_cli.doctor.report import CannotTell, Finding, size
from cairn_cli.local_deployment import read_resources
from cairn_engines.registry import runtime_of

_QUERY = "--query-gpu=index,uuid,name,memory.total,driver_version,compute_cap"
_VISIBLE = "CUDA_VISIBLE_DEVICES"
_SHARED_MEMORY = Path("/dev/shm")


class Card(NamedTuple):
    number: str
    uuid: str
    name: str
    mib: str
    """`[N/A]` on a card that uses the host's memory."""
    driver: str
    capability: str


class Host:
    title = "This machine (for a cluster, add --cluster)"

    def __init__(self, file: Path | None) -> None:
        self._file = file
        self._memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self._rdma = sorted(device.name for device in Path("/sys/class/infiniband").glob("*"))
        self._shared_memory = shutil.disk_usage(_SHARED_MEMORY).total if _SHARED_MEMORY.exists() else 0
        self._why_no_card = f"nvidia-smi lists none, or {_VISIBLE} leaves none."

    @cached_property
    def _cards(self) -> list[Card]:
        try:
            return visible_cards(output_of("nvidia-smi", _QUERY, "--format=csv,noheader,nounits"), os.getenv(_VISIBLE))
        except CannotTell as error:
            self._why_no_card = str(error)
            return []

    def describe(self) -> Iterator[Finding]:
        memory = f"Memory: {size(self._memory)}. /dev/shm: {size(self._shared_memory)}."
        yield Finding("machine", "note", f"Cores: {os.cpu_count()}. {memory} RDMA: {', '.join(self._rdma) or 'none'}.")
        kinds = (f"{c.name}, {c.mib} MiB, compute capability {c.capability}, driver {c.driver}" for c in self._cards)
        listed = "; ".join(f"{count} x {kind}" for kind, count in Counter(kinds).items())
        yield Finding("cards", "note", f"{listed}." if listed else f"None. {self._why_no_card}")

    def judge_pool(self, needs: Needs) -> Iterator[Finding]:
        if needs.gpus and self._cards:
            yield judge_drivers((card.driver for card in self._cards), is_cairns_image=False)
        if needs.wants_rdma and not self._rdma:
            yield Finding("RDMA", "warning", "There is no device, so transfers are slow unless the cards have NVLink.")

    def device_bytes(self, needs: Needs) -> float | None:
        if not needs.gpus:
            return self._memory
        mib = [card.mib for card in self._cards]
        return min(map(int, mib)) * 2**20 if mib and all(map(str.isdigit, mib)) else None

    def judge_together(self, pools: Sequence[Needs], models: dict[str, ModelFiles]) -> Iterator[Finding]:
        assert self._file is not None
        try:
            read_resources(self._file)
            yield Finding("cairn up", "passed", "It takes the file.")
        except click.ClickException as error:
            yield Finding("cairn up", "failed", error.message)
        # The workers of an engine that is a program get cards of their own. The others share them all.
        wanted = [needs.gpus * (needs.pods if runtime_of(needs.deployment.spec).executable else 0) for needs in pools]
        if count := max(sum(wanted), *(needs.gpus for needs in pools)):
            detail = f"The workers need {count}, and this machine has {len(self._cards)}."
            yield Finding("cards", "passed" if count <= len(self._cards) else "failed", detail)
        if shared := sum(needs.shared_memory * needs.pods for needs in pools):
            detail = f"The workers may use {size(shared)}, and /dev/shm holds {size(self._shared_memory)}."
            yield Finding("shared memory", "passed" if shared <= self._shared_memory else "warning", detail)

    def kernels_command(self, model: str, namespace: str | None) -> list[str]:
        if not self._cards:
            raise CannotTell("This machine has no GPU.")
        # The engine's environment, which has the kernels, need not be this command's.
        return ["cairn-kernels"] if shutil.which("cairn-kernels") else [sys.executable, "-P", "-m", "cairn_kernels"]


def visible_cards(listing: str, visible: str | None) -> list[Card]:
    rows = [[cell.strip() for cell in line.split(",")] for line in listing.splitlines()]
    cards = [Card(*row) for row in rows if len(row) == len(Card._fields)]
    if visible is None:
        return cards
    chosen = []
    for name in filter(None, map(str.strip, visible.split(","))):
        if name.startswith("MIG-") and cards:  # The listing has only whole cards.
            chosen.append(cards[0]._replace(name=f"MIG device of {cards[0].name}", mib="[N/A]"))
        chosen += [card for card in cards if card.number == name or card.uuid.startswith(name)]
    return chosen

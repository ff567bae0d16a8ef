"""This machine's ports, cores and GPUs, shared out among the workers of `cairn up`."""

import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice
from pathlib import Path

import click

from cairn_cli.local_deployment import LocalDeployment
from cairn_cli.processes import PYTHON, Program, free_ports
from cairn_cli.run_folder import SNAPSHOTS
from cairn_crds.model_deployment import Role
from cairn_engines.registry import BY_TYPE, runtime_of
from cairn_engines.revision import revision
from cairn_engines.runtime import LaunchOptions
from cairn_engines.weights import Weights
from cairn_engines.wire import TOKEN_VARIABLE
from cairn_store.catalog import WorkerEntry

_HOST = "127.0.0.1"
_GPUS = "CUDA_VISIBLE_DEVICES"


class Machine:
    def __init__(self, folder: Path, workers: int) -> None:
        self.snapshots = folder / SNAPSHOTS
        self._folder = folder
        self.take_port = free_ports(1 + 2 * workers).pop
        # llama.cpp's threads spin while they wait for each other, so more threads than cores is ruinous.
        self._threads = max(1, _usable_cores() // workers)
        listed = os.environ.get(_GPUS)
        self._gpus: Iterator[str] = map(str, count()) if listed is None else filter(None, listed.split(","))

    def worker(
        self, local: LocalDeployment, weights: Weights, name: str, role: Role, token: str
    ) -> tuple[Program, list[WorkerEntry]]:
        deployment, port = local.resource, self.take_port()
        runtime, transfer_port = runtime_of(deployment.spec), self.take_port()
        options = LaunchOptions(
            revision(deployment), weights, self.snapshots / name, _HOST, port, self._threads, token, transfer_port
        )
        options = replace(options, files_dir=self._folder / f"{name}.files", files_are_private=True)
        for file, text in runtime.files(deployment, options).items():
            options.files_dir.mkdir(mode=0o700, exist_ok=True)
            (options.files_dir / file).write_text(text, encoding="utf-8")
        command = [*runtime.wrapper(deployment.spec), *runtime.command(deployment, role, options)]
        environment = runtime.environment(deployment, role, options)
        if runtime.executable:
            environment |= {_GPUS: self._take_gpus(name, deployment.spec.gpus(role))} | local.hub_environment
        else:
            command = [*PYTHON, *command[2:]]  # In place of `python3 -m`.
            environment |= local.environment | {TOKEN_VARIABLE: token}
        program = Program(
            name,
            command,
            port,
            self._folder / f"{name}.log",
            environment,
            error_lines=runtime.error_lines,
            has_children=bool(runtime.executable),
        )
        model = deployment.spec.model
        kind, paired = BY_TYPE[runtime.type].kind, runtime.is_paired(deployment.spec)
        entry = WorkerEntry(
            name,
            f"http://{_HOST}:{port}",
            role,
            options.revision,
            kind,
            paired=paired,
            task=model.task,
            takes_adapters=model.adapters is not None,
        )
        return program, entry.each_rank(deployment.spec.ranks(role))

    def _take_gpus(self, name: str, wanted: int) -> str:
        taken = list(islice(self._gpus, wanted))
        if len(taken) < wanted:
            raise click.ClickException(f"{_GPUS} has too few GPUs: {name} needs {wanted}, and {len(taken)} are left.")
        return ",".join(taken)


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1

"""`cairn bench trace`, `autoscaling` and `placement`: the router's own placement, on a Redis that they start."""

import dataclasses
import json
import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import click

_COUNT = click.IntRange(min=1)
_JSON = click.option("--json", "as_json", is_flag=True, help="Print every figure, as JSON.")


class _Number(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        if not math.isfinite(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return float(number)


def _picture(_: click.Context, __: click.Parameter, path: Path | None) -> Path | None:
    if path and path.suffix not in (".png", ".svg", ".pdf"):
        raise click.BadParameter(f"{path} must end in .png, .svg or .pdf.")
    if path and not path.parent.is_dir():
        raise click.BadParameter(f"There is no folder {path.parent}.")
    return path


@click.command(context_settings={"show_default": True})
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--workers", default=8, type=_COUNT)
@click.option("--routers", default=1, type=_COUNT, help="Cairn's replicas, which take the requests in turn.")
@click.option("--load", default=0.8, type=_Number(min=0.01), help="The workers' use, if no token were computed twice.")
@click.option(
    "--cache",
    type=_Number(min=0),
    help="All the caches together, over the working set. Each holds at least the longest prompt.  [default: ample]",
)
@click.option("--hybrid", is_flag=True, help="A model that resumes only from checkpoints.")
@click.option("--fetch-speedup", default=25.0, type=_Number(min=0), help="How much faster fetching is than computing.")
@click.option("--half", type=click.Choice(["first", "second"]), help="Of the file's lines.  [default: all]")
@click.option("--copies", default=12, type=_COUNT, help="How many unrelated agents play each conversation.")
@click.option("--window", "window_s", default=7200.0, type=_Number(min=0), help="Seconds within which they start.")
@click.option("--seed", default=0, help="For when each starts.")
@click.option(
    "--plot",
    metavar="FILE",
    type=click.Path(dir_okay=False, path_type=Path),
    callback=_picture,
    help="Draw the figures, as PNG, SVG or PDF.",
)
@_JSON
def trace(
    file: Path,
    half: Literal["first", "second"] | None,
    copies: int,
    window_s: float,
    seed: int,
    plot: Path | None,
    as_json: bool,
    **sizing: Any,
) -> None:
    """Replay FILE through the router's placement and four baselines, against simulated workers.

    FILE has a Mooncake request on each line, or a kv-cache-tester conversation. It may be gzipped.
    """
    from cairn_bench.trace import report
    from cairn_bench.trace.formats import read_recordings
    from cairn_bench.trace.simulation import Sizing, compare
    from cairn_bench.trace.traffic import arrange

    requests = arrange(read_recordings(file, half), copies, window_s, seed)
    cluster = Sizing(**sizing).cluster(requests)
    with _own_redis() as redis_url:
        runs = compare(requests, cluster, redis_url)
    found = report.summarise(requests, cluster, runs)
    click.echo(json.dumps(dataclasses.asdict(found), indent=2) if as_json else report.text(found))
    if plot:
        from cairn_bench.trace.plots import draw

        draw(found, runs, plot)


@click.command(context_settings={"show_default": True})
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--workers", default=16, type=_COUNT, help="That the busiest hour needs.")
@click.option("--start", "start_s", default=300.0, type=_Number(min=0), help="Seconds that a worker takes to start.")
@click.option("--half", type=click.Choice(["first", "second"]), help="Of the file's lines.  [default: all]")
@click.option("--copies", default=12, type=_COUNT, help="How many times each conversation is played.")
@click.option("--seed", default=0, help="For when each starts.")
@_JSON
def autoscaling(
    file: Path,
    workers: int,
    start_s: float,
    half: Literal["first", "second"] | None,
    copies: int,
    seed: int,
    as_json: bool,
) -> None:
    """Spread the conversations of FILE over a day, and let the autoscaler size a pool of simulated workers.

    FILE is as for `cairn bench trace`.
    """
    from cairn_bench.trace.autoscaling import compare, over_a_day, text
    from cairn_bench.trace.formats import read_recordings

    requests = over_a_day(read_recordings(file, half), copies, seed)
    with _own_redis() as redis_url:
        found = compare(requests, workers, start_s, redis_url)
    click.echo(json.dumps(dataclasses.asdict(found), indent=2) if as_json else text(found))


@click.command(context_settings={"show_default": True})
@click.option("--workers", default=(8, 100, 1000), multiple=True, type=_COUNT, help="Repeat it.")
@click.option("--routers", default=(2, 8, 32), multiple=True, type=_COUNT, help="That share their load. Repeat it.")
@_JSON
def placement(workers: Sequence[int], routers: Sequence[int], as_json: bool) -> None:
    """Time one placement, and the sharing of load among routers, as the fleet grows. No worker runs."""
    import uvloop

    from cairn_bench.trace import scale

    with _own_redis() as redis_url:
        found = uvloop.run(scale.measure(workers, routers, redis_url))
    click.echo(json.dumps(dataclasses.asdict(found), indent=2) if as_json else scale.text(found))


@contextmanager
def _own_redis() -> Iterator[str]:
    from cairn_bench.router.programs import running
    from cairn_cli.processes import free_ports
    from cairn_cli.redis_server import local_redis

    with tempfile.TemporaryDirectory(prefix="cairn-bench-") as name:
        [port] = free_ports(1)
        local = local_redis(Path(name), port, durable=False)
        with running("Redis", local.program.command, port, Path(name)):
            yield local.url

"""A comparison as one picture: time to first token, reuse and balance."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from cairn_bench.trace.cluster import Outcome
from cairn_bench.trace.report import Report, heading

_SHARES = np.linspace(0, 1, 201)


def draw(report: Report, runs: Mapping[str, Sequence[Outcome]], path: Path) -> None:
    figure = Figure(figsize=(13, 4.2), layout="constrained")
    figure.suptitle(heading(report), fontsize="medium")
    waits, reuse, balance = figure.subplots(1, 3, width_ratios=(3, 2, 2))
    _draw_waits(waits, runs)
    _draw_reuse(reuse, report)
    _draw_balance(balance, report)
    figure.savefig(path, dpi=90)


def _draw_waits(axes: Axes, runs: Mapping[str, Sequence[Outcome]]) -> None:
    for name, outcomes in runs.items():
        axes.plot(np.quantile([one.first_token_s for one in outcomes], _SHARES), _SHARES, label=name)
    axes.axhline(0.9, color="grey", linestyle=":")
    axes.set(xscale="log", xlabel="seconds to first token", ylabel="requests", ylim=(0, 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(fontsize="small")


def _draw_reuse(axes: Axes, report: Report) -> None:
    for name, run in report.runs.items():
        axes.barh(name, run.reuse)
    axes.axvline(report.ceiling, color="grey", linestyle=":")
    axes.set(xlabel="reuse, and its ceiling")
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.invert_yaxis()


def _draw_balance(axes: Axes, report: Report) -> None:
    for name, run in report.runs.items():
        work = np.array(run.computed_by_worker)
        axes.scatter(work / work.mean(), [name] * len(work), alpha=0.6)
    axes.axvline(1, color="grey", linestyle=":")
    axes.set(xlabel="each worker's work, over the mean")
    axes.tick_params(labelleft=False)
    axes.invert_yaxis()

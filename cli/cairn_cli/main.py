"""The commands and their flags. Each imports what it needs when it runs, so that `--help` is quick."""

import asyncio
import logging
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Literal, TypeVar

import click

from cairn_cli.bench import bench
from cairn_cli.options import RedisUrl, ServerUrl

Command = TypeVar("Command", bound=Callable[..., None])


class _NoVerdictError(click.ClickException):
    exit_code = 2


@click.group()
@click.version_option(package_name="cairn-serving")
def cairn() -> None:
    """Serve open models to coding agents, with no turn waiting for tokens that were already seen."""


cairn.add_command(bench)


def _endpoint_options(command: Command) -> Command:
    options = [
        click.option("--host", default="127.0.0.1", show_default=True, help="Beyond loopback, requests need a key."),
        click.option("--port", default=8000, show_default=True, type=click.IntRange(0, 65535)),
        click.option("--no-auth", is_flag=True, help="Ask for no key, whatever the host and the Teams."),
        click.option(
            "--state-dir",
            type=click.Path(file_okay=False, path_type=Path),
            help="For the admin key, logs and snapshots.  [default: ~/.local/state/cairn]",
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


@cairn.command()
@click.argument("file", type=click.Path(path_type=Path))
@_endpoint_options
def up(file: Path, host: str, port: int, no_auth: bool, state_dir: Path | None) -> None:
    """Serve the ModelDeployments in FILE, as local processes.

    Once FILE has a Team, requests need a key.
    """
    from cairn_cli.endpoint import Endpoint
    from cairn_cli.local_deployment import read_resources
    from cairn_cli.up import run_up

    deployments, teams = read_resources(file)
    run_up(deployments, teams, Endpoint.open(host, port, no_auth, state_dir, has_teams=bool(teams)))


@cairn.command()
@click.option("--worker", "workers", multiple=True, required=True, type=ServerUrl(), help="A server. Repeat it.")
@click.option("--prefill", "prefills", multiple=True, type=ServerUrl(), help="A server that only prefills. Repeat it.")
@click.option(
    "--min-tokens",
    default=1024,
    show_default=True,
    type=click.IntRange(min=1),
    help="A turn with this many tokens to compute goes through a --prefill server.",
)
@click.option(
    "--max-wait-for-room",
    default=120,
    show_default=True,
    metavar="SECONDS",
    type=click.IntRange(1, 86_400),
    help="The longest that a turn waits for room in a full KV cache.",
)
@click.option("--redis", "redis_url", type=RedisUrl(), help="A Redis to share with other routers.  [default: its own]")
@click.option(
    "--history",
    type=click.Choice(["auto", "strip", "preserve"]),
    default="auto",
    show_default=True,
    help="What becomes of the reasoning before the newest user message.",
)
@click.option("--no-restore", is_flag=True, help="Keep no replies in Redis, and so put back nothing that clients drop.")
@_endpoint_options
def route(
    workers: tuple[str, ...],
    prefills: tuple[str, ...],
    min_tokens: int,
    max_wait_for_room: int,
    redis_url: str | None,
    history: Literal["auto", "strip", "preserve"],
    no_restore: bool,
    host: str,
    port: int,
    no_auth: bool,
    state_dir: Path | None,
) -> None:
    """Run the router alone, over servers that are already running.

    If the servers need a key, put it in CAIRN_WORKER_TOKEN.
    """
    from cairn_cli.endpoint import Endpoint
    from cairn_cli.route import run_route
    from cairn_prompt.policy import Rules

    if both := set(workers) & set(prefills):
        raise click.UsageError(f"{min(both)} is given as both --worker and --prefill.")
    run_route(
        {**dict.fromkeys(workers, "decode"), **dict.fromkeys(prefills, "prefill")},
        Rules(history, not no_restore),
        min_tokens,
        max_wait_for_room,
        redis_url,
        Endpoint.open(host, port, no_auth, state_dir),
    )


@cairn.command()
@click.argument("file", type=click.Path(path_type=Path))
def render(file: Path) -> None:
    """Print the objects that the operator would create for the ModelDeployments in FILE."""
    from cairn_crds.manifest import ManifestError, load_manifest
    from cairn_operator.render import render_yaml

    try:
        click.echo(render_yaml(load_manifest(file).deployments), nl=False)
    except ManifestError as error:
        raise click.ClickException(str(error)) from error


@cairn.command()
@click.argument("request_id", required=False)
@click.option("--team", metavar="NAME", help="List only this team's turns.  [default: all that the key may see]")
@click.option("--since", metavar="DURATION", help="List the turns of the last 90s, 10m, 1h30m...  [default: 1h]")
@click.option("--url", default="http://127.0.0.1:8000", show_default=True, type=ServerUrl(), help="The endpoint.")
def explain(request_id: str | None, team: str | None, since: str | None, url: str) -> None:
    """Say why a request waited, and what to change. With no REQUEST_ID, list the slowest turns and their causes.

    REQUEST_ID is the response's x-request-id. If the endpoint needs a key, put it in CAIRN_API_KEY.
    """
    from cairn_cli.explain import explain_request, explain_slowest

    if request_id is None:
        click.echo(explain_slowest(url, team, "1h" if since is None else since))
    elif (team, since) != (None, None):
        raise click.UsageError("--team and --since choose the turns to list, so give them without a REQUEST_ID.")
    else:
        click.echo(explain_request(url, request_id))


@cairn.command()
@click.option("--url", default="http://127.0.0.1:8000", show_default=True, type=ServerUrl(), help="The endpoint.")
@click.option("--since", metavar="DAY", help="The first day, as 2027-01-31 or 7d.  [default: the month's first]")
@click.option("--until", metavar="DAY", help="The last day.  [default: today]")
@click.option("--team", metavar="NAME", help="Only this team.  [default: all that the key may see]")
@click.option("--by", default="day,team,key,model,user", show_default=True, help="What gets a row of its own.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV that is safe to open in a spreadsheet.")
def usage(url: str, by: str, as_json: bool, as_csv: bool, **filters: str | None) -> None:
    """Show requests, and cached, computed and output tokens, for charge-back.

    If the endpoint needs a key, put it in CAIRN_API_KEY. A team's key shows only that team.
    """
    from cairn_cli.usage import usage_report

    if as_json and as_csv:
        raise click.UsageError("Give --json or --csv, not both.")
    click.echo(usage_report(url, by, filters, "json" if as_json else "csv" if as_csv else "table"))


@cairn.command(context_settings={"show_default": True})
@click.option("--url", default="http://127.0.0.1:8000", type=ServerUrl(), help="Its key is read from CAIRN_API_KEY.")
@click.option("--model", required=True)
@click.option("--token-limit", default=30_000, type=click.IntRange(min=500), help="The longest conversation to try.")
@click.option("--revision", help="On Cairn, check this revision, which may be a candidate.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def check(url: str, model: str, token_limit: int, revision: str | None, as_json: bool) -> None:
    """Probe any OpenAI endpoint for context that it loses with no error.

    The exit status is 1 if a probe fails, and 2 if the check could not be run.
    """
    from cairn_bench.check import findings
    from cairn_bench.check.run import NoVerdict, run_check

    def on_finding(finding: findings.Finding) -> None:
        if not as_json:
            click.echo(findings.row(finding))

    try:
        found = asyncio.run(run_check(url, model, revision, token_limit, on_finding))
    except NoVerdict as error:
        raise _NoVerdictError(str(error)) from error
    click.echo(findings.as_json(model, found) if as_json else f"\n{findings.conclusion(found)}")
    raise SystemExit(1 if findings.failures(found) else 0)


@cairn.command(context_settings={"show_default": True})
@click.argument("file", required=False, type=click.Path(path_type=Path))
@click.option("--cluster", is_flag=True, help="Look at the cluster of kubectl's current context, not at this machine.")
@click.option("--namespace", "-n", help="With --cluster, where FILE names none.  [default: left to kubectl]")
@click.option("--url", type=ServerUrl(), help="Also try this endpoint. Its key is read from CAIRN_API_KEY.")
@click.option("--model", help="The one to try.  [default: those of FILE, or the first that the endpoint lists]")
@click.option("--token-limit", default=30_000, type=click.IntRange(min=500), help="The longest conversation to try.")
@click.option("--report", default="cairn-doctor.md", type=click.Path(dir_okay=False, path_type=Path))
def doctor(
    file: Path | None,
    cluster: bool,
    namespace: str | None,
    url: str | None,
    model: str | None,
    token_limit: int,
    report: Path,
) -> None:
    """Say whether this machine or a cluster can run FILE, and how well a running model does.

    The report has no prompts or keys. The exit status is 1 if anything in it failed.
    """
    from cairn_cli.doctor.run import run_doctor

    if namespace and not cluster:
        raise click.UsageError("--namespace needs --cluster.")
    if model and not url:
        raise click.UsageError("--model needs --url.")
    if file and file.resolve() == report.resolve():
        raise click.UsageError("--report would overwrite FILE.")
    raise SystemExit(0 if run_doctor(file, cluster, namespace, url, model, token_limit, report) else 1)


@cairn.group()
def key() -> None:
    """Make API keys."""


@key.command()
@click.argument("team")
@click.option("--model", "models", multiple=True, help="A model that the team may use. Repeat it.  [default: all]")
@click.option("--requests-per-minute", type=int, help="A limit, as are the next four.  [default: none]")
@click.option("--uncached-input-tokens-per-minute", type=int)
@click.option("--output-tokens-per-minute", type=int)
@click.option("--concurrent-requests", type=int)
@click.option("--tokens-per-month", type=int)
@click.option("--namespace", "-n", help="Cairn's own, for a cluster.  [default: left to kubectl]")
def new(team: str, models: tuple[str, ...], namespace: str | None, **limits: int | None) -> None:
    """Print a Secret with a new key, and the Team named TEAM that holds it.

    Give the output to `kubectl create`, or add it to the file of `cairn up`. The key is stored nowhere else.
    """
    from cairn_cli.key import new_team_yaml

    click.echo(new_team_yaml(team, models or ["*"], limits, namespace), nl=False)


@cairn.group()
def template() -> None:
    """Look into chat templates."""


@template.command()
@click.argument("source")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def inspect(source: str, as_json: bool) -> None:
    """Show what a chat template does with reasoning.

    SOURCE is a Jinja file, a GGUF file, a model's folder, or hf://OWNER/REPOSITORY.
    """
    from cairn_cli.template_report import inspect_template

    click.echo(inspect_template(source, as_json=as_json))


def main() -> None:
    logging.basicConfig(format="%(message)s")
    for package in ("cairn_cli", "cairn_crds", "cairn_engines", "cairn_router", "cairn_worker"):
        logging.getLogger(package).setLevel(logging.INFO)
    # Until processes are running, as during a download, either signal just unwinds the command.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        cairn()
    except ModuleNotFoundError as error:
        sys.exit(f"Error: {error.name} is not installed. This command needs Cairn installed with its [local] extra.")
    except OSError as error:
        sys.exit(f"Error: {error}")

"""`cairn check`."""

import asyncio

import click

from cairn_cli.options import ServerUrl


class _NoVerdictError(click.ClickException):
    exit_code = 2


@click.command(context_settings={"show_default": True})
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

    def tell(finding: findings.Finding) -> None:
        if not as_json:
            click.echo(findings.row(finding))

    try:
        found = asyncio.run(run_check(url, model, revision, token_limit, tell))
    except NoVerdict as error:
        raise _NoVerdictError(str(error)) from error
    click.echo(findings.as_json(model, found) if as_json else f"\n{findings.conclusion(found)}")
    raise SystemExit(1 if findings.failures(found) else 0)

"""The app of `vllm launch render`, with DeepSeek V4's encoder and parsers, called in its own process."""

import asyncio
from unittest.mock import patch

import httpx
from offline import answer, make_model, replies_only


async def main(replies):
    from vllm import AsyncEngineArgs
    from vllm.config import VllmConfig
    from vllm.entrypoints.cli.serve import make_arg_parser
    from vllm.entrypoints.launchers.app import build_app
    from vllm.entrypoints.launchers.render.app_state import init_render_app_state
    from vllm.platforms import current_platform
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    flags = [f"--{name}=deepseek_v4" for name in ("tokenizer-mode", "reasoning-parser", "tool-call-parser")]
    flags += [f"--model={make_model()}", "--enable-auto-tool-choice"]
    arguments = make_arg_parser(FlexibleArgumentParser()).parse_args(flags)
    # No model runs, so the platform has nothing to set up.
    with patch.object(type(current_platform), "check_and_update_config"):
        config = VllmConfig(model_config=AsyncEngineArgs.from_cli_args(arguments).create_model_config())
    app = build_app(arguments, ("render",))
    await init_render_app_state(config, app.state, arguments)
    client = httpx.AsyncClient(transport=httpx.ASGITransport(app, raise_app_exceptions=False), base_url="http://app")

    async def post(path, body):
        response = await client.post(path, json=body)
        return response.status_code, response.json()

    await answer(post, replies)


if __name__ == "__main__":
    asyncio.run(main(replies_only()))

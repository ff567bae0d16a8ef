"""SGLang's handlers of /tokenize and /detokenize, with DeepSeek V4's encoder, and no scheduler behind them."""

import asyncio
import json
import sys
from pathlib import Path
from types import SimpleNamespace

from offline import answer, make_model, replies_only


async def main(replies):
    from pydantic import ValidationError
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.entrypoints.openai.protocol import DetokenizeRequest, TokenizeRequest
    from sglang.srt.entrypoints.openai.serving_tokenize import OpenAIServingDetokenize, OpenAIServingTokenize
    from sglang.srt.parser.template_manager import TemplateManager
    from sglang.srt.runtime_context import get_context, publish
    from sglang.srt.server_args import ServerArgs
    from transformers import AutoTokenizer

    model = make_model()
    # This tool parser selects the encoder, as the model's architecture would.
    arguments = ServerArgs(
        model_path=model, device="cpu", reasoning_parser="deepseek-v4", tool_call_parser="deepseekv4"
    )
    publish(arguments, role="tokenizer")
    manager = SimpleNamespace(
        server_args=arguments,
        model_path=model,
        served_model_name="default",
        model_config=ModelConfig(model),
        tokenizer=AutoTokenizer.from_pretrained(model),
        processor=None,
        config_value=get_context().config_leaf,
        request_logger=SimpleNamespace(log_requests=False),
    )
    templates = TemplateManager()
    templates.initialize_templates(manager, model)
    routes = {
        "/tokenize": (TokenizeRequest, OpenAIServingTokenize(manager, templates)),
        "/detokenize": (DetokenizeRequest, OpenAIServingDetokenize(manager)),
    }

    async def post(path, body):
        request_type, handler = routes[path]
        try:
            response = await handler.handle_request(request_type.model_validate(body), None)
        except ValidationError as error:
            return 400, {"message": str(error)}
        if hasattr(response, "status_code"):
            return response.status_code, json.loads(response.body)
        return 200, response.model_dump()

    await answer(post, replies)


if __name__ == "__main__":
    # Last, so that SGLang's own build of the encoder is used where it is installed.
    sys.path.append(str(Path(sys.prefix).with_name("deepseek-recipe")))
    asyncio.run(main(replies_only()))

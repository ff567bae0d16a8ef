"""DeepSeek V4's encoder behind an engine's own routes, as a renderer for the router's probe."""

import asyncio
import json
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

from cairn_engines.client import ServerError
from cairn_router.fleet import templates
from cairn_store.catalog import WorkerEntry


@dataclass
class Encoder:
    process: subprocess.Popen
    chat_path: str
    tokens_field: str
    text_field: str
    renders: int = 0

    def post(self, path, body):
        print(json.dumps([path, body]), file=self.process.stdin, flush=True)
        line = self.process.stdout.readline()
        assert line, "the engine's script has ended"
        status, reply = json.loads(line)
        if status != 200:
            raise ServerError(status, json.dumps(reply))
        return reply

    async def render(self, chat):
        self.renders += 1
        return self.post(self.chat_path, chat)[self.tokens_field]

    async def tokenize(self, text):
        return self.post("/tokenize", {"prompt": text, "add_special_tokens": False})["tokens"]

    def spell(self, tokens):
        return self.post("/detokenize", {"tokens": tokens, "skip_special_tokens": False})[self.text_field]

    async def probe(self, settings):
        async def apply_template(chat):
            return self.spell(await self.render(chat))

        renderer = SimpleNamespace(apply_template=apply_template, template_text=lambda: asyncio.sleep(0, ""))
        return await templates._probe(renderer, settings, WorkerEntry("worker", "", "decode", "revision", ""))


@contextmanager
def encoder(command, script, small_model, **routes):
    with tempfile.TemporaryDirectory() as folder:
        line = [command, "python", Path(__file__).with_name(script), small_model, folder]
        with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
            try:
                yield Encoder(process, **routes)
            finally:
                process.kill()

"""What the two engines' scripts share. They run in the engine's own Python, and open no port."""

import json
import os
import sys
from pathlib import Path

from tokenizers import AddedToken, Tokenizer

BAR, GAP = "\uff5c", "\u2581"
BEGIN, END = (f"<{BAR}{edge}{GAP}of{GAP}sentence{BAR}>" for edge in ("begin", "end"))
NAMES = ("User", "Assistant", "System", "latest_reminder", "deepseek_image")
MARKERS = ["<think>", "</think>", f"{BAR}DSML{BAR}", *(f"<{BAR}{name}{BAR}>" for name in NAMES)]


def replies_only():
    """Engines log to standard output, so that goes to standard error from here on."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    return replies


def make_model():
    """A folder with no weights. Its tokenizer is a small model's, with a token for each of DeepSeek V4's markers."""
    small, folder = map(Path, sys.argv[1:3])
    tokenizer = Tokenizer.from_file(str(small / "tokenizer.json"))
    tokenizer.add_special_tokens([BEGIN, END])
    tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in MARKERS])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": BEGIN, "eos_token": END}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    config = json.loads((small / "config.json").read_text())
    config |= {"vocab_size": tokenizer.get_vocab_size(), "max_position_embeddings": 8192}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


async def answer(post, replies):
    """Each line of standard input has a path and a body, and gets a line with a status and a body."""
    for line in sys.stdin:
        print(json.dumps(await post(*json.loads(line))), file=replies, flush=True)

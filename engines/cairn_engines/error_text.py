"""The message of an engine's error, as a caller may see it. Pure."""

import re

_MAX_CHARACTERS = 2000
_TRACEBACK = re.compile(r'Traceback \(most recent call last\):|File "[^"\n]*", line \d+.*(?:\n {4}.*)*+')
# Routes, URLs and JSON pointers look much the same, and help the caller.
_ABSOLUTE_PATH = r"(?:file://|~|(?<![\w/#.\]-]))/(?!v1/|admin/)(?:[\w.@+-]+/)+[\w.@+-]*"
_SOURCE_FILE = r"(?<![\w./-])[\w.-]*/(?!/)[\w./-]*\.(?:py|c|cc|cpp|cu|h|hpp|rs|so|gguf|safetensors|jinja)\b"
_PATH = re.compile(rf"(?:{_ABSOLUTE_PATH}|(?<!:){_SOURCE_FILE})(?::\d+)*")
_TOO_LONG = re.compile(
    r"context length|maximum model length|prompt is too long|exceeds the maximum number of tokens"
    r"|(?:input|prompt)[^.]{0,80} the maximum allowed length|tokens\) is too large to process",
    re.IGNORECASE,
)


def presentable(message: str) -> str:
    """Short, and with nothing about the engine's files. A long message has its cause at one end or the other."""
    message = _TRACEBACK.sub("", message).strip()
    if len(message) > _MAX_CHARACTERS:
        half = _MAX_CHARACTERS // 2
        # Cut between words, since half a path may not look like one.
        message = f"{message[:half].rpartition(' ')[0]} ... {message[-half:].partition(' ')[2]}"
    return _PATH.sub("[path]", message)


def says_too_long(message: str) -> bool:
    """vLLM and SGLang give no code for a prompt that does not fit, and word it differently at each check."""
    return bool(_TOO_LONG.search(message))

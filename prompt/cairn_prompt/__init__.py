"""Pure logic on prompts: canonical messages, the digest chain, the template probe and the reasoning policy."""

from typing import Any

Json = dict[str, Any]

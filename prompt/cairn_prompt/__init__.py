"""Pure logic on prompts: canonical messages, the digest chain and the stable prefix."""

from typing import Any

Json = dict[str, Any]

"""vLLM, whether Cairn started it or not. NIXL moves state between its servers."""

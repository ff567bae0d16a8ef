"""What runs in a worker: the engine's command line, and Cairn's llama.cpp worker."""

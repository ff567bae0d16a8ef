"""The router's HTTP/1.1 server, on llhttp. Its writes are plain calls, so a chunk is relayed without waking a task."""

ARG BASE=python:3.11-slim-bookworm
FROM ${BASE}
# The launcher and Ray, with a small Ray program in vLLM's place.
ENV PYTHONUNBUFFERED=1
WORKDIR /opt/cairn

# The dependencies, through a package with no source yet, so that a change of source reuses this layer.
COPY pyproject.toml constraints.txt ./
RUN touch README.md \
    && python3 -m pip install --no-cache-dir --constraint constraints.txt ".[ray]" \
    && useradd --no-log-init --uid 2000 --gid 0 --home-dir /tmp cairn

COPY . .
RUN python3 -m pip install --no-cache-dir --no-deps --force-reinstall . \
    && install --mode=755 tests/rigs/ray_engine.py /usr/local/bin/vllm

# The root may be read-only.
ENV HOME=/tmp
WORKDIR /tmp
USER 2000:0
ENTRYPOINT ["python3", "-m", "cairn_worker.launcher"]

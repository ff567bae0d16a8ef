# The vLLM worker: the official image, with Ray and the launcher for a worker of several pods.
ARG BASE=vllm/vllm-openai:v0.33.0
FROM ${BASE}
USER 0
ENV PYTHONUNBUFFERED=1
WORKDIR /opt/cairn

# The dependencies, through a package with no source yet, so that a change of source reuses this layer.
# No constraints: they would replace the versions that vLLM is built with.
COPY pyproject.toml ./
RUN touch README.md && python3 -m pip install --no-cache-dir ".[ray]"

COPY . .
RUN python3 -m pip install --quiet --no-cache-dir --no-deps --force-reinstall .

# The root may be read-only.
ENV HOME=/tmp
WORKDIR /tmp
USER 2000:0
ENTRYPOINT ["python3", "-m", "cairn_worker.launcher"]

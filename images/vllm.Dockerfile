# The vLLM worker: the official image, with Cairn's kernels, and with Ray and the launcher for a worker of several pods.
ARG BASE=vllm/vllm-openai:v0.36.0
FROM ${BASE}
USER 0
ENV PYTHONUNBUFFERED=1
WORKDIR /opt/cairn

# The dependencies, through a package with no source yet, so that a change of source reuses this layer.
# No constraints: they would replace the versions that vLLM is built with.
COPY pyproject.toml ./
RUN touch README.md && python3 -m pip install --no-cache-dir ".[ray]"

# Compiled by the image's own Triton, which needs no GPU for that.
ENV CAIRN_KERNELS_COMPILED=/opt/cairn-kernels
COPY kernels kernels
RUN python3 -m pip install --quiet --no-cache-dir --no-deps ./kernels \
    && TRITON_CACHE_DIR=$CAIRN_KERNELS_COMPILED python3 -m cairn_kernels compile --sm 100 --sm 120

COPY . .
RUN python3 -m pip install --quiet --no-cache-dir --no-deps --force-reinstall .

# The root may be read-only.
ENV HOME=/tmp
WORKDIR /tmp
USER 2000:0
ENTRYPOINT ["python3", "-m", "cairn_worker.launcher"]

# The SGLang worker: the official image, with Cairn's kernels, and with the launcher for a worker of several pods.
ARG BASE=lmsysorg/sglang:v1.0.1
FROM ${BASE}
USER 0
ENV PYTHONUNBUFFERED=1
WORKDIR /opt/cairn

# The dependencies, through a package with no source yet, so that a change of source reuses this layer.
# No constraints: they would replace the versions that SGLang is built with.
COPY pyproject.toml ./
RUN touch README.md && python3 -m pip install --no-cache-dir . \
    && { id 2000 || useradd --no-log-init --uid 2000 --gid 0 --home-dir /tmp cairn; }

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

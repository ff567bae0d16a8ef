# The router and the operator.
ARG BASE=python:3.11-slim-bookworm
FROM ${BASE}
ENV PYTHONUNBUFFERED=1
WORKDIR /opt/cairn

# The dependencies, through a package with no source yet, so that a change of source reuses this layer.
COPY pyproject.toml constraints.txt ./
RUN touch README.md \
    && python3 -m pip install --no-cache-dir --constraint constraints.txt ".[router,operator]" \
    && useradd --no-log-init --uid 2000 --gid 0 --home-dir /tmp cairn

COPY . .
RUN python3 -m pip install --quiet --no-cache-dir --no-deps --force-reinstall .

# The root may be read-only.
ENV HOME=/tmp
WORKDIR /tmp
USER 2000:0
CMD ["python3", "-m", "cairn_router", "--help"]

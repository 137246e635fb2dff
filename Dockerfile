ARG PYTHON_IMAGE=python:3.15-slim-trixie

# The kernels are compiled for a named processor, or each other model of host would compile again.
FROM ${PYTHON_IMAGE} AS base-amd64
ENV NUMBA_CPU_NAME=x86-64-v3
FROM ${PYTHON_IMAGE} AS base-arm64
ENV NUMBA_CPU_NAME=generic

# hadolint ignore=DL3006
FROM base-${TARGETARCH} AS base
ENV NUMBA_CPU_FEATURES="" PATH=/opt/fuzzyserve/bin:$PATH

FROM base AS build
WORKDIR /source
COPY pyproject.toml requirements.txt README.md LICENSE ./
COPY ruleengine ruleengine
COPY service service
RUN python -m venv /opt/fuzzyserve \
 && /opt/fuzzyserve/bin/pip install --no-cache-dir --constraint requirements.txt . \
 && /opt/fuzzyserve/bin/pip uninstall --yes pip setuptools
# -P, so that the installed package is compiled. Every user reads the cache next to its modules.
RUN /opt/fuzzyserve/bin/python -P -m fuzzyserve.serving.compiler_pool \
 && chmod -R a+rX /opt/fuzzyserve

FROM base
# For a standalone container, which has no Redis URL and so runs its own.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends redis-server \
 && rm -rf /var/lib/apt/lists/*
RUN install -d -o 10001 -g 10001 -m 700 /data
COPY --from=build /opt/fuzzyserve /opt/fuzzyserve
COPY deploy/entrypoint /opt/fuzzyserve/bin/entrypoint
ENV FUZZYSERVE_HOST=0.0.0.0 FUZZYSERVE_PORT=8000 FUZZYSERVE_DATA_DIR=/data
# Not only in the entry point, which `docker exec` skips. Training kernels compile into /data/cache.
ENV XDG_CACHE_HOME=/data/cache TMPDIR=/data/tmp
USER 10001:10001
VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s \
  CMD ["python", "-I", "-c", "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['FUZZYSERVE_PORT'])); c.request('GET', '/readyz'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["entrypoint"]
CMD ["serve"]

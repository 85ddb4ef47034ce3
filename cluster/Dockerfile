# The image of every pod. Build it from the repository's root, with `make image`.
# nvcc and a compiler are there for DeepSpeed, which builds its CPU optimizer at run time.
# The CUDA version must have the same major number as that of the torch wheel.
ARG BASE=nvidia/cuda:13.0.2-devel-ubuntu24.04
# The Python that constraints.txt was locked with. The base has another.
FROM python:3.11-slim-bookworm AS python
FROM ${BASE}
SHELL ["/bin/bash", "-o", "pipefail", "-c"]

# AWS's installer brings libfabric and aws-ofi-nccl. Without them NCCL silently falls back to TCP.
# From 1.48 it takes this base for one of NVIDIA's NGC images, and leaves parts out unless told not to.
ARG EFA_VERSION=1.48.0
RUN export DEBIAN_FRONTEND=noninteractive \
    && apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates curl \
        libexpat1 libffi8 libreadline8t64 libsqlite3-0 libssl3t64 netbase \
    && curl --fail --silent --show-error --location \
        "https://efa-installer.amazonaws.com/aws-efa-installer-${EFA_VERSION}.tar.gz" | tar --extract --gzip --directory /tmp \
    && (cd /tmp/aws-efa-installer && ./efa_installer.sh --yes --skip-kmod --skip-limit-conf --no-verify \
        --disable-ngc --disable-build-ngc) \
    && rm -rf /tmp/aws-efa-installer /var/lib/apt/lists/* \
    && test -e /opt/amazon/efa/lib/libfabric.so.1 \
    && test -e /opt/amazon/ofi-nccl/lib/libnccl-net-ofi.so
ENV PATH=/opt/venv/bin:/opt/amazon/efa/bin:${PATH} \
    LD_LIBRARY_PATH=/opt/amazon/ofi-nccl/lib:/opt/amazon/efa/lib:${LD_LIBRARY_PATH} \
    NCCL_NET_PLUGIN=ofi \
    PIP_NO_CACHE_DIR=1 \
    PYTHONUNBUFFERED=1

COPY --from=python /usr/local /usr/local
RUN ldconfig && python3.11 -c 'import bz2, ctypes, lzma, sqlite3, ssl'

# The dependencies get a layer of their own, so that a change to rayft rebuilds in seconds.
# The extra `aws` is also for the server of mlflow.yaml, which runs this image too.
WORKDIR /opt/rayft
COPY pyproject.toml constraints.txt ./
RUN python3.11 -m venv /opt/venv \
    && python -c 'import tomllib; p = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
extras = p["optional-dependencies"]; names = ("qlora", "aws", "wandb", "tensorboard"); \
print(*p["dependencies"], *(one for name in names for one in extras[name]), sep="\n")' \
        | pip install --constraint constraints.txt --requirement /dev/stdin
COPY README.md ./
COPY rayft rayft
RUN pip install --no-deps .

# 1000 is the base image's user `ubuntu`.
RUN install --directory --owner 1000 --group 1000 /app
USER 1000:1000
WORKDIR /app
COPY --chown=1000:1000 jobs jobs
COPY --chown=1000:1000 examples examples

# Packages that do not fit together stop the build here, not a run on rented GPUs.
RUN rayft doctor --packages

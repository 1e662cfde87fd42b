# From the root of a clone, with docker, podman or buildah:
#   docker build -f deploy/Dockerfile --target worker -t rollmq-worker .
#   docker build -f deploy/Dockerfile --target learner -t rollmq-learner .

# Each needs python3, 3.11 or later, with venv. The one that builds also needs a C compiler and Python's headers.
ARG BASE_IMAGE=python:3.12-slim
ARG BUILD_IMAGE=python:3.12

FROM ${BUILD_IMAGE} AS wheel
COPY . /source
RUN python3 -m venv /builder && /builder/bin/pip wheel --no-deps --wheel-dir /wheel /source
# An install may do without the kernels, but such a worker could not serve the native engine.
RUN python3 -m zipfile --list /wheel/*.whl | grep -q '_kernels.*[.]so' \
    || { echo "The kernels were not built. BUILD_IMAGE needs a C compiler and Python's headers." >&2; exit 1; }

FROM ${BASE_IMAGE} AS base
# A distribution's own Python refuses pip outside a virtual environment.
RUN useradd --uid 10001 rollmq && install -d -m 1777 /runs && python3 -m venv /opt/rollmq
ENV PATH=/opt/rollmq/bin:$PATH PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1 HOME=/tmp USER=rollmq
WORKDIR /app
COPY --from=wheel /wheel /source/requirements-worker.txt /source/constraints.txt /install/
RUN pip install -r /install/requirements-worker.txt

FROM base AS learner
RUN pip install -c /install/constraints.txt /install/*.whl
USER 10001

# Workers and brokers need no torch.
FROM base AS worker
RUN pip install --no-deps /install/*.whl
USER 10001

# From the root of a clone:
#   docker build -f deploy/Dockerfile --target worker -t rollmq-worker .
#   docker build -f deploy/Dockerfile --target learner -t rollmq-learner .
# Not the slim image, which has no compiler for the native engine's kernels.
FROM python:3.12 AS wheel
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheel /source

FROM python:3.12-slim AS base
RUN useradd --uid 10001 rollmq && install -d -m 1777 /runs
ENV PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1 HOME=/tmp USER=rollmq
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

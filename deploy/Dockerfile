# Build from the repository's root: docker build --file deploy/Dockerfile --target cpu .
FROM python:3.11.13-slim-bookworm AS base
ENV PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore PYTHONUNBUFFERED=1
# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 10001 --create-home evenstep \
    && install --directory --owner evenstep --group evenstep /cache/engines /cache/huggingface
ENV EVENSTEP_HOST=0.0.0.0 EVENSTEP_CACHE_DIR=/cache/engines HF_HOME=/cache/huggingface
WORKDIR /src
COPY constraints.txt .
EXPOSE 50051 8000 9464
# Healthy means ready. The first start downloads the checkpoint and builds engines.
HEALTHCHECK --interval=10s --timeout=5s --start-period=60m \
    CMD ["python", "-c", "from http.client import HTTPConnection as C; c = C('127.0.0.1', 9464); c.request('GET', '/readyz'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["evenstep"]
CMD ["serve"]

# The torch and TensorRT wheels bring their CUDA libraries, and the container runtime brings the driver.
# constraints.txt pins both. They are CUDA 13 builds, so the host needs driver 580 or later.
FROM base AS gpu
# Triton needs a C compiler. Debian keeps only a package's latest revision, so a pin would break the build.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir --constraint constraints.txt torch
COPY . .
# This also reaches NVIDIA's own package index, for TensorRT's libraries.
RUN pip install --no-cache-dir --constraint constraints.txt ".[tensorrt]"
USER 10001
WORKDIR /home/evenstep

FROM base AS cpu
# PyPI's torch would bring gigabytes of CUDA libraries. Its dependencies come with the next install.
RUN pip install --no-cache-dir --constraint constraints.txt --no-deps --index-url https://download.pytorch.org/whl/cpu torch
COPY . .
RUN pip install --no-cache-dir --constraint constraints.txt .
USER 10001
WORKDIR /home/evenstep

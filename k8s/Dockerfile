# From the repository's root:
#   docker build -f k8s/Dockerfile -t guiderail:0.1.0-gpu .
#   docker build -f k8s/Dockerfile -t guiderail:0.1.0-cpu \
#     --build-arg EXTRA=cpu --build-arg BASE=debian:bookworm-slim .

# vLLM compiles some kernels when a model loads, so the GPU image needs the CUDA toolkit.
ARG BASE=nvidia/cuda:13.0.1-devel-ubuntu24.04
FROM ${BASE}
ARG EXTRA=gpu-latest

# KubeRay's probes call wget, and the hook that drains a pod calls pgrep. NCCL needs the verbs
# libraries for RDMA.
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        ca-certificates g++ ibverbs-providers libnuma1 librdmacm1 procps \
        python3-dev python3-venv wget \
    && rm -rf /var/lib/apt/lists/*

ENV VIRTUAL_ENV=/opt/guiderail PATH=/opt/guiderail/bin:$PATH UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1
RUN python3 -m venv $VIRTUAL_ENV && pip install --no-cache-dir uv \
    # KubeRay starts Ray in a login shell, which resets PATH.
    && echo "export PATH=$PATH" > /etc/profile.d/guiderail.sh

WORKDIR /src
COPY pyproject.toml README.md constraints-${EXTRA}.txt ./
RUN uv pip install -r pyproject.toml --extra ${EXTRA} -c constraints-${EXTRA}.txt
# Otherwise each new pod fetches and compiles FlashInfer's kernels while it holds its GPUs.
# `vllm download-kernels` runs this command too, but only on a machine that has a GPU.
RUN [ ${EXTRA} = cpu ] || PIP_NO_CACHE_DIR=1 python -m flashinfer download-kernels
COPY guiderail guiderail
RUN uv pip install --no-deps .

RUN useradd --create-home --non-unique --uid 1000 guiderail
USER 1000
ENV HOME=/home/guiderail
WORKDIR /home/guiderail
CMD ["guiderail", "--help"]

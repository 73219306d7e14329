# rlcore and vLLM for NVIDIA GPUs, from released wheels at the versions that rlcore's CI tests. Nothing is compiled here.
# No image has been built from this file yet. docs/installation.md says what has been checked.
#
#   docker build -t rlcore .
#   docker run --rm --gpus all --ipc=host rlcore rlcore selftest
#
# PyTorch's wheel is built for CUDA 13.0. The `devel` image has nvcc and the CUDA headers, with which vLLM's kernel
# libraries compile at run time.
ARG BASE=nvidia/cuda:13.0.3-devel-ubuntu24.04
FROM ${BASE}

# Triton and torch.compile build C extensions at run time, so they need a compiler and Python's headers.
# NCCL reaches InfiniBand through libibverbs and its providers.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        build-essential ca-certificates ibverbs-providers libibverbs1 python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

RUN python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PIP_CONSTRAINT=/opt/rlcore/constraints.txt PIP_NO_CACHE_DIR=1

# The large wheels have a layer of their own, which a change to rlcore's code does not rebuild.
COPY constraints.txt /opt/rlcore/
ARG VLLM=0.36.0
RUN pip install "vllm==$VLLM"

# vLLM would otherwise download or compile FlashInfer's kernels as it starts. This takes them from FlashInfer's own
# index; --build-arg FLASHINFER_KERNELS= leaves them out.
ARG FLASHINFER_KERNELS=yes
RUN if [ -n "$FLASHINFER_KERNELS" ]; then flashinfer download-kernels; fi

COPY . /opt/rlcore
WORKDIR /opt/rlcore
RUN pip install --editable ".[vllm,postgres,test]"
CMD ["rlcore", "selftest"]

# This file has never been built: see docs/deploying.md.
FROM python:3.12-slim-bookworm

# The compiler stays in the image: on a GPU, Triton builds its launchers as the server starts.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*

# PyPI's PyTorch brings its own CUDA libraries. For a far smaller image that uses no GPU, pass
# --build-arg TORCH_INDEX= and the address of PyTorch's CPU index, from its install page.
ARG TORCH_INDEX=
ENV PIP_NO_CACHE_DIR=1
RUN pip install ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} "torch==2.13.0"

RUN --mount=target=/source pip install "/source[video]"

# Downloads, compiled kernels and stored files all go under this folder.
RUN useradd --uid 1000 --home-dir /data --create-home sapwood
USER 1000
WORKDIR /data
ENV HOME=/data

EXPOSE 30000
ENTRYPOINT ["sapwood", "serve", "--host", "0.0.0.0"]

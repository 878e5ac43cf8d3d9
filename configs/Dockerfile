# Build from the repository's root. These commands make a frontend image, a worker image on top of
# an engine's image, and a standalone image with the transformers backend:
#   docker build -f configs/Dockerfile -t dyn-frontend .
#   docker build -f configs/Dockerfile -t dyn-worker --build-arg BASE=YOUR_ENGINES_IMAGE .
#   docker build -f configs/Dockerfile -t dyn --build-arg EXTRAS=transformers .
ARG BASE=python:3.12-slim
FROM ${BASE}
ARG EXTRAS=""

COPY pyproject.toml README.md /src/
COPY dyn_cli /src/dyn_cli
# constraints.txt is left out, because its versions would replace those pinned in an engine's image.
RUN python3 -m pip install --no-cache-dir "/src${EXTRAS:+[$EXTRAS]}" && rm -r /src \
    && useradd --uid 10001 --create-home dyn
USER 10001
ENV HOME=/home/dyn

EXPOSE 8000
# The launcher stops and reaps its own child processes, so the container needs no init process.
ENTRYPOINT ["dyn"]
CMD ["--help"]

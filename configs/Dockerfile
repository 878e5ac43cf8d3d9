# Build from the repository's root. These commands make a frontend image, a worker image on top of
# an engine's image, and a standalone image with the transformers backend:
#   docker build -f configs/Dockerfile -t dyn-frontend .
#   docker build -f configs/Dockerfile -t dyn-worker --build-arg BASE=YOUR_ENGINES_IMAGE .
#   docker build -f configs/Dockerfile -t dyn --build-arg EXTRAS=transformers .
# Then:
#   docker run -p 8000:8000 -v dyn-cache:/home/dyn/.cache --stop-timeout 60 dyn serve MODEL
ARG BASE=python:3.12-slim
FROM ${BASE}
ARG EXTRAS=""

COPY pyproject.toml README.md /src/
COPY dyn_cli /src/dyn_cli
# constraints.txt is left out, because its versions would replace those pinned in an engine's image.
# The cache directory is made here, so that a volume that is mounted on it belongs to the user.
RUN python3 -m pip install --no-cache-dir "/src${EXTRAS:+[$EXTRAS]}" && rm -r /src \
    && useradd --uid 10001 --create-home dyn && install -d -o dyn -g dyn /home/dyn/.cache
USER 10001
ENV HOME=/home/dyn

# A published port leads to the container's own address, which loopback, dyn's default, is not.
ENV DYN_HTTP_HOST=0.0.0.0
EXPOSE 8000
HEALTHCHECK --start-period=30m CMD ["dyn", "status"]
# The launcher stops and reaps its own child processes, so the container needs no init process.
ENTRYPOINT ["dyn"]
CMD ["--help"]

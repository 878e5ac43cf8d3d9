# From the repository's root:
#   docker build -f configs/Dockerfile -t dyn-frontend .
#   docker build -f configs/Dockerfile -t dyn-worker --build-arg BASE=YOUR_ENGINES_IMAGE .
#   docker build -f configs/Dockerfile -t dyn --build-arg EXTRAS=transformers .
ARG BASE=python:3.12-slim
FROM ${BASE}
ARG EXTRAS=""

COPY pyproject.toml README.md /src/
COPY dyn_cli /src/dyn_cli
# Without constraints.txt, whose versions would replace those that an engine's image has pinned.
RUN python3 -m pip install --no-cache-dir "/src${EXTRAS:+[$EXTRAS]}" && rm -r /src \
    && useradd --uid 10001 --create-home dyn
USER 10001
ENV HOME=/home/dyn

EXPOSE 8000
# The launcher reaps and ends its own children, so it needs no init process.
ENTRYPOINT ["dyn"]
CMD ["--help"]

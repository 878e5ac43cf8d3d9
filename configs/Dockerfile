# From the repository's root:
#   docker build -f configs/Dockerfile -t dyn-frontend .
#   docker build -f configs/Dockerfile -t dyn-worker --build-arg BASE=YOUR_ENGINES_IMAGE .
ARG BASE=python:3.12-slim
FROM ${BASE}

COPY pyproject.toml README.md /src/
COPY dyn_cli /src/dyn_cli
RUN python3 -m pip install --no-cache-dir /src && rm -r /src

EXPOSE 8000
# The launcher reaps and ends its own children, so it needs no init process.
ENTRYPOINT ["dyn"]
CMD ["serve", "--host", "0.0.0.0"]

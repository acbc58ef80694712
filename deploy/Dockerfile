# From the repository's root: docker build -f deploy/Dockerfile -t orch .
FROM python:3.11-slim
# DeepSpeed builds its ops on first use.
RUN apt-get update && apt-get install -y --no-install-recommends g++ openssh-client && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml README.md /src/
COPY agent /src/agent
COPY orchestrator /src/orchestrator
RUN pip install --no-cache-dir "/src[train]" && useradd --create-home orch
COPY --chown=orch examples /home/orch/examples
USER orch
WORKDIR /home/orch
ENTRYPOINT ["orch"]

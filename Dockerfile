# The AIP sidecar. It needs no writable root and runs nothing from /tmp; all that it keeps is in the one volume.
FROM python:3.12-slim AS build
WORKDIR /source
COPY pyproject.toml requirements-dev.lock ./
# The lock also holds the tools for development. As a constraint, it pins only what is needed.
RUN python -m venv /opt/crewledger && sed -E '/--hash=/d; s/ \\$//' requirements-dev.lock > constraints.txt
COPY README.md ./
COPY receipts receipts
COPY flows flows
COPY server server
RUN /opt/crewledger/bin/pip install --no-cache-dir --constraint constraints.txt .

FROM python:3.12-slim
ARG VOLUME=/var/lib/aip-crewai
RUN useradd --uid 10001 --user-group --no-create-home --home-dir $VOLUME/home crewledger \
    && install -d -m 700 -o 10001 -g 10001 $VOLUME $VOLUME/home $VOLUME/crewai $VOLUME/training
COPY --from=build /opt/crewledger /opt/crewledger
# Erasing rewrites a database through a temporary file, for which /tmp is too small.
ENV PATH=/opt/crewledger/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    HOME=$VOLUME/home \
    CREWAI_STORAGE_DIR=$VOLUME/crewai \
    SQLITE_TMPDIR=$VOLUME \
    AIP_CREWAI_STATE_FILE=$VOLUME/runs.json \
    AIP_CREWAI_TRAINING_DIR=$VOLUME/training
# The registry is imported from here.
WORKDIR /app
USER 10001:10001
VOLUME /var/lib/aip-crewai
EXPOSE 8090
CMD ["aip-crewai-sidecar"]

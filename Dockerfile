# FROM cannot read a file, so a test keeps this equal to .python-version.
ARG PYTHON_VERSION=3.14
ARG PYTHON_IMAGE=python:${PYTHON_VERSION}-slim-trixie

FROM ${PYTHON_IMAGE} AS build
# Optional dependencies, such as protobuf,geo
ARG EXTRAS=protobuf
WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY streamdq streamdq
RUN python -m venv --without-pip /opt/streamdq \
    && pip --python /opt/streamdq/bin/python install --no-cache-dir --constraint constraints.txt ".[${EXTRAS}]"

FROM ${PYTHON_IMAGE}
COPY --from=build /opt/streamdq /opt/streamdq
ENV PATH=/opt/streamdq/bin:$PATH \
    PYTHONDONTWRITEBYTECODE=1 \
    STREAMDQ_HTTP=0.0.0.0:6066
# Mount topologies/, rules/ and sinks/ here.
WORKDIR /etc/streamdq
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
EXPOSE 6066
ENTRYPOINT ["streamdq"]
CMD ["--help"]

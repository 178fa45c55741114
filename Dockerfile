# NVIDIA's container toolkit supplies the driver and the wheels bring CUDA, so plain Python is enough.
ARG BASE_IMAGE=python:3.12-slim
# runtime only serves finished bundles, and has no torch.
ARG INSTALL=full

# A stage of its own, so that only a change to the dependencies themselves installs them again.
FROM ${BASE_IMAGE} AS requirements
ARG INSTALL
# tensorrt installs both flavours. rtx leaves out tensorrt, which is several GB and needs a GPU to build.
ARG FLAVOR=tensorrt
# 13 needs driver r580 or later. 12 is for older drivers.
ARG CUDA=13
ARG EXTRAS="cluster onnx models video"
COPY pyproject.toml /src/
COPY runtime/pyproject.toml /src/runtime/
COPY deploy/requirements.py /src/deploy/
RUN case "$FLAVOR" in tensorrt) extra=tensorrt ;; rtx) extra= ;; *) echo 'FLAVOR must be tensorrt or rtx' >&2; exit 1 ;; esac \
    && python3 /src/deploy/requirements.py --install "$INSTALL" --cuda "$CUDA" --extras $EXTRAS $extra >/requirements.txt

FROM ${BASE_IMAGE}
RUN useradd --uid 10001 --create-home trtbuild && install -d -o trtbuild /data
COPY --from=requirements /requirements.txt /src/
RUN python3 -m venv /opt/trtbuild && /opt/trtbuild/bin/pip install --no-cache-dir -r /src/requirements.txt
COPY . /src
ARG INSTALL
RUN /opt/trtbuild/bin/pip install --no-cache-dir --no-deps "/src/${INSTALL#full}"

USER 10001
ENV PATH=/opt/trtbuild/bin:$PATH \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility,video \
    TRTBUILD_HOST=0.0.0.0 \
    TRTBUILD_DATA_DIR=/data \
    TRTBUILD_CACHE_DIR=/data/tensorrt-cache
VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=30s --timeout=5s --start-period=30s \
    CMD ["python", "-c", "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.environ.get('TRTBUILD_PORT', 8000))); c.request('GET', '/readyz'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["trtbuild"]
CMD ["serve"]

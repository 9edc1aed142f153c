FROM python:3.12-slim AS build
COPY pyproject.toml README.md /source/
COPY client /source/client
COPY server /source/server
RUN python -m venv /opt/nearkin && /opt/nearkin/bin/pip install --no-cache-dir /source

FROM python:3.12-slim
COPY --from=build /opt/nearkin /opt/nearkin
RUN useradd --uid 10001 nearkin && install -d -o nearkin -m 700 /data
USER 10001
# On this address the server starts only with a key and TLS, or a waiver of each.
ENV PATH=/opt/nearkin/bin:$PATH \
    NEARKIN_SERVE_DATA=/data/nearkin \
    NEARKIN_SERVE_HOST=0.0.0.0 \
    NEARKIN_SERVE_HTTP_PORT=7465 \
    NEARKIN_SERVE_LOG_FORMAT=json
VOLUME /data
EXPOSE 7464 7465
ENTRYPOINT ["nearkin"]
CMD ["serve"]

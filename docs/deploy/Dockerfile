# From the project's root: docker build -f docs/deploy/Dockerfile -t trioflux .
FROM python:3.13-slim

COPY pyproject.toml README.md /build/
COPY src /build/src
RUN pip install --no-cache-dir "/build[all]"

RUN useradd --system --uid 10001 trioflux && install -d -o trioflux /data
USER 10001
VOLUME /data
# Agents and tools are imported from this directory.
WORKDIR /app

# Without TRIOFLUX_JWT_SECRET or a JWKS URL, requests from outside the container are refused.
ENV TRIOFLUX_HOST=0.0.0.0 TRIOFLUX_STORE=/data/trioflux.db
EXPOSE 8000
HEALTHCHECK --interval=5s --timeout=5s --start-period=15s CMD ["python", "-c", "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.environ.get('TRIOFLUX_PORT', 8000))); c.request('GET', '/healthz'); raise SystemExit(c.getresponse().status != 200)"]
# With no shell in between, SIGTERM reaches the server, which drains.
ENTRYPOINT ["trioflux", "serve"]

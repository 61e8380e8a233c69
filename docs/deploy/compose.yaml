# Two nodes on one PostgreSQL, behind nginx.
name: trioflux

x-node: &node
  build:
    context: ../..
    dockerfile: docs/deploy/Dockerfile
  environment:
    TRIOFLUX_STORE: postgresql://trioflux@postgres/trioflux
    TRIOFLUX_JWT_SECRET: ${TRIOFLUX_JWT_SECRET:?set it to the output of openssl rand -hex 32}
    # These pass through if they are set. With none, the nodes serve the demo agent.
    TRIOFLUX_MODEL:
    TRIOFLUX_BASE_URL:
    TRIOFLUX_API:
    TRIOFLUX_MODEL_KEY:
  depends_on:
    postgres:
      condition: service_healthy
  # Longer than --drain-seconds.
  stop_grace_period: 30s
  restart: unless-stopped

services:
  node1: *node
  node2: *node

  # It has no password, so it publishes no port.
  postgres:
    image: postgres:17-alpine
    environment:
      POSTGRES_USER: trioflux
      POSTGRES_HOST_AUTH_METHOD: trust
    volumes:
      - database:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1]
      interval: 2s
      start_period: 60s
    restart: unless-stopped

  nginx:
    image: nginx:stable-alpine
    ports:
      # Plain HTTP would show tokens to the network: add TLS before you widen this.
      - 127.0.0.1:8080:8080
    volumes:
      - ./nginx.conf:/etc/nginx/nginx.conf:ro
    # nginx looks up the nodes' addresses only when it starts.
    depends_on:
      node1: &ready
        condition: service_healthy
        restart: true
      node2: *ready
    stop_grace_period: 30s
    restart: unless-stopped

volumes:
  database:

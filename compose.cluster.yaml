# A whole cluster on one host. See docs/deployment.md.
#   for name in POSTGRES VALKEY S3; do echo "${name}_PASSWORD=$(openssl rand -hex 24)"; done >>.env
#   docker compose -f compose.cluster.yaml up --build
name: trtbuild-cluster

x-stores: &stores
  TRTBUILD_DATABASE_URL: postgresql://trtbuild:${POSTGRES_PASSWORD:?set it in .env, with openssl rand -hex 24}@postgres/trtbuild
  TRTBUILD_BROKER_URL: valkey://:${VALKEY_PASSWORD:?set it in .env, with openssl rand -hex 24}@valkey:6379/0
  TRTBUILD_STORAGE_URL: s3://trtbuild/store?endpoint=http://s3:8333
  AWS_ACCESS_KEY_ID: trtbuild
  AWS_SECRET_ACCESS_KEY: ${S3_PASSWORD:?set it in .env, with openssl rand -hex 24}
  AWS_EC2_METADATA_DISABLED: "true"

x-access: &access
  # The proxy is published on loopback only, so a key is optional. Set one before you publish it wider.
  TRTBUILD_ALLOW_UNAUTHENTICATED: "true"
  TRTBUILD_API_KEYS: ${TRTBUILD_API_KEYS:-}
  TRTBUILD_ALLOWED_HOSTS: ${TRTBUILD_ALLOWED_HOSTS:-proxy}
  TRTBUILD_GRPC_PORT: "8001"

x-store: &store
  restart: unless-stopped
  networks: [stores]

# Each container's /data is a volume of its own, and only a cache.
x-trtbuild: &trtbuild
  init: true
  restart: unless-stopped
  build: {context: ., args: {FLAVOR: rtx}}
  depends_on:
    postgres: {condition: service_healthy}
    valkey: {condition: service_healthy}
    s3: {condition: service_healthy}

x-worker: &worker
  <<: *trtbuild
  environment: *stores
  networks: [stores]
  stop_grace_period: 61m # a worker finishes its builds, which may take an hour
  healthcheck: # in place of the image's, which needs an HTTP port
    test: find /data/worker-alive -mmin -1 | grep -q .

x-gpu: &gpu
  build: {context: ., args: {FLAVOR: tensorrt, CUDA: "${TRTBUILD_CUDA:-13}"}}
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: all, capabilities: [gpu, compute, utility, video]}

services:
  proxy:
    image: caddy:2.11.2-alpine
    restart: unless-stopped
    ports:
      - "127.0.0.1:${TRTBUILD_PORT:-8000}:8000"
      - "127.0.0.1:${TRTBUILD_GRPC_PORT:-8001}:8001"
    volumes:
      - ./deploy/Caddyfile:/etc/caddy/Caddyfile:ro

  api:
    <<: *trtbuild
    environment:
      <<: [*stores, *access]
      TRTBUILD_DEVICE: cpu
    networks: [default, stores]
    stop_grace_period: 40s
    deploy: {replicas: 2}

  gpu-api:
    <<: [*gpu, *trtbuild]
    profiles: [gpu-api]
    environment:
      <<: [*stores, *access]
      TRTBUILD_DEVICE: cuda
    networks:
      default: {aliases: [api]}
      stores:
    stop_grace_period: 40s

  worker:
    <<: *worker
    command: [worker, --flavor, rtx]
    deploy: {replicas: 2}

  gpu-worker:
    <<: [*gpu, *worker]
    profiles: [gpu]
    command: [worker, --flavor, tensorrt]

  postgres:
    <<: *store
    image: postgres:18.6-alpine
    environment:
      POSTGRES_USER: trtbuild
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD}
    volumes:
      - postgres:/var/lib/postgresql
    healthcheck: # over TCP, because the server that first sets up the database listens only on a socket
      test: pg_isready --host 127.0.0.1 --username trtbuild
      interval: 5s
      start_period: 60s

  valkey:
    <<: *store
    image: valkey/valkey:9.1.0-alpine
    command: [valkey-server, --requirepass, "${VALKEY_PASSWORD}", --save, ""]
    environment:
      REDISCLI_AUTH: ${VALKEY_PASSWORD}
    healthcheck:
      test: valkey-cli ping | grep -q PONG
      interval: 5s

  s3:
    <<: *store
    image: chrislusf/seaweedfs:4.18
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1 # the master, volume server and filer ask for no key, so they stay inside
      - -master.telemetry=false
      - -master.volumePreallocate=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=0
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port.iceberg=0
    environment:
      AWS_ACCESS_KEY_ID: trtbuild
      AWS_SECRET_ACCESS_KEY: ${S3_PASSWORD}
    volumes:
      - s3:/data
    stop_grace_period: 30s
    healthcheck: # a new store answers 15 to 20 s before it takes writes
      test: wget -q -O /dev/null http://127.0.0.1:8333/healthz && sleep 20
      timeout: 30s
      interval: 5s
      start_period: 60s

networks:
  stores: {internal: true}

volumes:
  postgres:
  s3:

# With a GPU:     docker compose up --build
# Build-only host: docker compose --profile cpu up --build cpu
x-access: &access
  # The ports are published on loopback only, so a key is optional. Set one before you publish them wider.
  TRTBUILD_ALLOW_UNAUTHENTICATED: "true"
  TRTBUILD_API_KEYS: ${TRTBUILD_API_KEYS:-}
  TRTBUILD_ALLOWED_HOSTS: ${TRTBUILD_ALLOWED_HOSTS:-trtbuild,cpu}
  TRTBUILD_GRPC_PORT: "8001"

x-service: &service
  init: true
  restart: unless-stopped
  stop_grace_period: 40s
  ports:
    - "127.0.0.1:${TRTBUILD_PORT:-8000}:8000"
    - "127.0.0.1:${TRTBUILD_GRPC_PORT:-8001}:8001"
  volumes:
    - data:/data

services:
  trtbuild:
    <<: *service
    build:
      context: .
      args:
        FLAVOR: ${TRTBUILD_FLAVOR:-tensorrt}
        CUDA: ${TRTBUILD_CUDA:-13}
    environment:
      <<: *access
      TRTBUILD_DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu, compute, utility, video]

  cpu:
    <<: *service
    profiles: [cpu]
    build:
      context: .
      args:
        FLAVOR: rtx
    environment:
      <<: *access
      TRTBUILD_DEVICE: cpu

volumes:
  data:

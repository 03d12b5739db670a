# One server, Prometheus and Grafana. Choose one profile: rocm, cuda or cpu.
#
#   docker compose -f deploy/compose.yaml --profile cpu up --build
#
# Every port is published on loopback only. See docs/deployment.md.
name: mla-serve

x-confined: &confined
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-build: &build
  context: ..
  dockerfile: deploy/Dockerfile

x-environment: &environment
  MLA_LAYERS: ${MLA_LAYERS:-61}
  MLA_KV_FORMAT: ${MLA_KV_FORMAT:-fp8}
  MLA_CACHE_BYTES: ${MLA_CACHE_BYTES:-auto}
  MLA_PREFIX_CACHE: ${MLA_PREFIX_CACHE:-false}
  MLA_HOST_CACHE_BYTES: ${MLA_HOST_CACHE_BYTES:-0}
  # Giving it a size turns the store on.
  MLA_STORE_BYTES: ${MLA_STORE_BYTES:-0}
  MLA_STORE_DIR: ${MLA_STORE_BYTES:+/var/lib/mla}
  MLA_STOP_SAVE_TIME: 10m

x-server: &server
  <<: *confined
  ports: ["127.0.0.1:50051:50051"]
  networks:
    default:
      aliases: [mla-server]
  read_only: true
  tmpfs:
    - /run/mla:uid=10001,gid=10001
    - /tmp
  volumes: ["store:/var/lib/mla"]
  # Without a store it exits within ten seconds.
  stop_grace_period: 10m15s

services:
  rocm:
    <<: *server
    profiles: [rocm]
    image: mla-serve:0.1.0-rocm
    build:
      <<: *build
      args:
        BASE_IMAGE: docker.io/rocm/dev-ubuntu-24.04:7.2.4
    environment:
      <<: *environment
      MLA_BACKEND: hip
      HIP_VISIBLE_DEVICES: ${GPU:-0}
    devices: [/dev/kfd, /dev/dri]
    # The devices keep their group's number on the host, which is seldom the image's.
    group_add: [video, "${RENDER_GID:-render}"]

  cuda:
    <<: *server
    profiles: [cuda]
    image: mla-serve:0.1.0-cuda
    build:
      <<: *build
      args:
        BUILD_IMAGE: docker.io/nvidia/cuda:13.0.2-devel-ubuntu24.04
        BASE_IMAGE: docker.io/library/ubuntu:24.04
    environment:
      <<: *environment
      MLA_BACKEND: cuda
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              device_ids: ["${GPU:-0}"]
              capabilities: [gpu, compute]

  cpu:
    <<: *server
    profiles: [cpu]
    image: mla-serve:0.1.0-cpu
    build: *build
    environment:
      <<: *environment
      MLA_BACKEND: cpu
      MLA_CACHE_BYTES: ${MLA_CACHE_BYTES:-1GiB}

  prometheus:
    <<: *confined
    image: docker.io/prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus

  # It has no accounts, and so no password: whoever reaches the port may look, and nobody may edit.
  grafana:
    <<: *confined
    image: docker.io/grafana/grafana:12.3.1
    depends_on: [prometheus]
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/mla-serve.json
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro

volumes:
  prometheus:
  store:

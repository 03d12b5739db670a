# mla-server and mla-client, for any backend. Build it from the repository's root; see
# docs/deployment.md for the arguments that each GPU takes.
#
# The server loads a GPU's runtime only when it starts, so the MI355X image is the CPU image's
# programs on another BASE_IMAGE. That one's glibc and libstdc++ must be as new as BUILD_IMAGE's.
# A smaller ROCm base needs ROCm 7's rocm-hip-runtime.
#
# The server writes only to /run/mla, to a store such as /var/lib/mla and, with ROCm, to /tmp.
ARG BUILD_IMAGE=docker.io/library/debian:12-slim
ARG BASE_IMAGE=docker.io/library/debian:12-slim

FROM ${BUILD_IMAGE} AS build
WORKDIR /src
COPY scripts/lib/setup.sh scripts/lib/
RUN bash -euc 'source scripts/lib/setup.sh; install_build_packages binutils patchelf'
COPY . .
ARG MLA_JOBS
RUN bash -euc 'source scripts/lib/setup.sh; configure -DMLA_BUILD_TESTS=OFF; build mla-server mla-client' \
    && scripts/bundle /bundle mla-server mla-client \
    && rm -rf /bundle/scripts

FROM ${BASE_IMAGE}
COPY --from=build /bundle /opt/mla
# The programs are run once, so that a base on which they cannot start fails the build.
RUN groupadd --gid 10001 mla \
    && useradd --uid 10001 --gid 10001 --no-log-init --home-dir /tmp --shell /usr/sbin/nologin mla \
    && install -d -o mla -g mla /run/mla /var/lib/mla \
    && ln -s /opt/mla/bin/mla-server /opt/mla/bin/mla-client /usr/local/bin/ \
    && mla-server --version \
    && mla-client --help >/dev/null

ARG BASE_IMAGE
ARG VERSION=0.1.0
ARG REVISION=unknown
LABEL org.opencontainers.image.title="mla-serve" \
      org.opencontainers.image.description="MLA decode attention over a paged KV cache, by gRPC" \
      org.opencontainers.image.version="${VERSION}" \
      org.opencontainers.image.revision="${REVISION}" \
      org.opencontainers.image.base.name="${BASE_IMAGE}"

# A published port cannot reach the container's loopback. The socket serves the health check and
# `docker exec`, whatever the port and with or without TLS.
ENV MLA_LISTEN=0.0.0.0:50051 \
    MLA_METRICS_LISTEN=0.0.0.0:9464 \
    MLA_LOCAL_LISTEN=unix:/run/mla/mla.sock \
    MLA_TARGET=unix:/run/mla/mla.sock
EXPOSE 50051 9464
USER 10001:10001
HEALTHCHECK --interval=10s --timeout=5s --start-period=2m CMD ["mla-client", "health"]
ENTRYPOINT ["mla-server"]

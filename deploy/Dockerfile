# One image for NATS, servers, agents, executors and the command line. From the top of the checkout:
#     docker build --file deploy/Dockerfile --tag sandfleet:0.1.0 .
# `--build-context binary=target/release` takes the program from that folder, and compiles nothing.

FROM docker.io/library/rust:1.95-slim-trixie AS build
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/source/target \
    cargo build --release --locked \
    && install -D --strip "${CARGO_TARGET_DIR:-target}/release/sandfleet" /built/sandfleet

FROM scratch AS binary
COPY --from=build /built/sandfleet /sandfleet

# Debian 13's CRIU fails on recent kernels. A later one needs its own suite's libraries, and so their loader.
FROM docker.io/library/debian:forky-slim AS criu
RUN apt-get update \
    && apt-get install --yes --no-install-recommends criu
RUN install -D -t /opt/criu /usr/sbin/criu $(ldd /usr/sbin/criu | grep -o '/[^ ]*') \
    && printf '#!/bin/sh\nexec %s --library-path /opt/criu /opt/criu/criu "$@"\n' /opt/criu/ld-linux-* >/opt/criu/start \
    && chmod 755 /opt/criu/start

FROM docker.io/library/debian:trixie-slim
# For the driver qemu, or for sandboxes to see in this image's /usr.
ARG EXTRA_PACKAGES=""
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        bubblewrap ca-certificates curl e2fsprogs python3 runc runsc slirp4netns $EXTRA_PACKAGES \
    && rm -rf /var/lib/apt/lists/*
# A new volume takes the owner of the folder that it is mounted on.
RUN useradd --uid 7420 --user-group --home-dir /var/lib/sandfleet --shell /usr/sbin/nologin sandfleet \
    && install -d -o sandfleet -g sandfleet /var/lib/sandfleet /etc/sandfleet \
    && ln -s /opt/criu/start /usr/local/sbin/criu
COPY --from=criu /opt/criu /opt/criu
# Debian 13's own NATS gets no more fixes from its makers.
COPY --from=docker.io/library/nats:2.15.1-alpine /usr/local/bin/nats-server /usr/local/bin/nats-server
COPY --from=binary /sandfleet /usr/local/bin/sandfleet
USER 7420:7420
ENTRYPOINT ["sandfleet"]
CMD ["--help"]

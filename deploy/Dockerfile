# One image for NATS, servers, agents, executors and the command line. From the top of the checkout:
#     docker build --file deploy/Dockerfile --tag sandfleet:0.1.0 .

FROM rust:1.95-slim-trixie AS build
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/source/target \
    cargo install --locked --path services/cli --root /built

FROM debian:trixie-slim
# Sandboxes see this image's /usr, so add to it what they should have. For runc to keep memory through a
# pause, add CRIU 4.2 or later too. Debian 13's fails on recent kernels.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        bubblewrap ca-certificates curl e2fsprogs python3 runc slirp4netns \
    && rm -rf /var/lib/apt/lists/*
# A new volume takes the owner of the folder that it is mounted on.
RUN useradd --uid 7420 --user-group --home-dir /var/lib/sandfleet --shell /usr/sbin/nologin sandfleet \
    && install -d -o sandfleet -g sandfleet /var/lib/sandfleet /etc/sandfleet
# Debian 13's own NATS gets no more fixes from its makers.
COPY --from=nats:2.15.1-alpine /usr/local/bin/nats-server /usr/local/bin/nats-server
COPY --from=build /built/bin/sandfleet /usr/local/bin/sandfleet
USER 7420:7420
ENTRYPOINT ["sandfleet"]
CMD ["--help"]

# Three NATS nodes, two servers and a worker on one machine, with TLS. The first start makes the secrets.
#     docker compose --file deploy/compose.yaml up --build --detach
#     docker compose --file deploy/compose.yaml run --rm cli run -- echo hello
name: sandfleet

x-image: &image
  image: sandfleet:0.1.0
  pull_policy: never
  read_only: true

x-unprivileged: &unprivileged
  <<: *image
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

# Each host sees only its own folder of what `init` wrote.
x-folder: &folder
  type: volume
  source: cluster
  target: /etc/sandfleet
  read_only: true

x-nats: &nats
  <<: *unprivileged
  entrypoint: [/etc/sandfleet/start]
  environment:
    SANDFLEET_NATS_DATA: /var/lib/sandfleet
  depends_on:
    init: {condition: service_completed_successfully}
  restart: unless-stopped

x-server: &server
  <<: *unprivileged
  entrypoint: [/etc/sandfleet/start]
  # Open calls to sandboxes get 25 s to finish.
  stop_grace_period: 30s
  healthcheck:
    test: [CMD, curl, --fail, --silent, --cacert, /etc/sandfleet/ca.pem, "https://localhost:7420/readyz"]
    interval: 5s
    start_period: 1m
  depends_on: [nats-1, nats-2, nats-3]
  restart: unless-stopped

services:
  init:
    <<: *unprivileged
    build: {context: .., dockerfile: deploy/Dockerfile}
    command: [init, /etc/sandfleet, --node, "nats-1,nats-2,nats-3", --server, "server-1,server-2"]
    network_mode: none
    volumes: ["cluster:/etc/sandfleet"]

  nats-1:
    <<: *nats
    volumes: [{<<: *folder, volume: {subpath: nats-nats-1-4222, nocopy: true}}, "nats-1:/var/lib/sandfleet"]
  nats-2:
    <<: *nats
    volumes: [{<<: *folder, volume: {subpath: nats-nats-2-4222, nocopy: true}}, "nats-2:/var/lib/sandfleet"]
  nats-3:
    <<: *nats
    volumes: [{<<: *folder, volume: {subpath: nats-nats-3-4222, nocopy: true}}, "nats-3:/var/lib/sandfleet"]

  server-1:
    <<: *server
    volumes: [{<<: *folder, volume: {subpath: server-server-1-7420, nocopy: true}}]
    ports: ["127.0.0.1:7420:7420"]
  server-2:
    <<: *server
    volumes: [{<<: *folder, volume: {subpath: server-server-2-7420, nocopy: true}}]
    ports: ["127.0.0.1:7430:7420"]

  # It gives the agent what that needs to join, and nothing of the admin's. One that has joined needs no token.
  invite:
    <<: *unprivileged
    entrypoint: [sh, -ec]
    command:
      - |
        cd /etc/sandfleet && . ./admin.env
        cp ca.pem worker.env /var/lib/sandfleet
        sandfleet token create --role join --ttl 10m >/var/lib/sandfleet/join-token
    volumes: [*folder, "invitation:/var/lib/sandfleet"]
    depends_on:
      server-1: {condition: service_healthy}
      server-2: {condition: service_healthy}

  agent:
    <<: *image
    # It makes namespaces, mounts and cgroups. Its sandboxes get none of these rights.
    privileged: true
    user: "0:0"
    entrypoint: [sh, -ec]
    command:
      - |
        . /etc/sandfleet/worker.env
        export SANDFLEET_JOIN_TOKEN="$$(cat /etc/sandfleet/join-token)"
        exec sandfleet agent --id worker-1 --data /var/lib/sandfleet --drain-on-stop 1m
    # Sandboxes end with the container, so the agent drains first.
    stop_grace_period: 75s
    volumes: ["invitation:/etc/sandfleet:ro", "agent:/var/lib/sandfleet"]
    depends_on:
      invite: {condition: service_completed_successfully}
    restart: unless-stopped

  cli:
    <<: *unprivileged
    profiles: [cli]
    entrypoint: [sh, -ec, '. /etc/sandfleet/admin.env; exec sandfleet "$$@"', sh]
    volumes: [*folder]

volumes:
  agent:
  cluster:
  invitation:
  nats-1:
  nats-2:
  nats-3:

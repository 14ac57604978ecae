# Three NATS nodes, two servers and a worker on one machine, with TLS. The first start makes the secrets.
#     docker build --file deploy/Dockerfile --tag sandfleet:0.1.0 .
#     docker compose --file deploy/compose.yaml up --detach
#     docker compose --file deploy/compose.yaml run --rm cli run -- echo hello
name: sandfleet

x-image: &image
  image: sandfleet:0.1.0
  pull_policy: never
  read_only: true
  tmpfs: ["/tmp:mode=1777"]

x-unprivileged: &unprivileged
  <<: *image
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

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
  # Each host gets only its own folder, in a volume of its own: podman 5.4 would ignore a `subpath`, and show it all.
  init:
    <<: *unprivileged
    build: {context: .., dockerfile: deploy/Dockerfile}
    # Engines differ in whose a new volume is.
    user: "0:0"
    cap_add: [CHOWN, DAC_OVERRIDE, FOWNER]
    entrypoint: [sh, -ec]
    command:
      - |
        sandfleet init /etc/sandfleet --node nats-1,nats-2,nats-3 --server server-1,server-2
        chown -R sandfleet: /etc/sandfleet
        for host in /hosts/*; do cp -a /etc/sandfleet/*-"$${host##*/}"-*/. "$$host"; done
    network_mode: none
    volumes:
      - cluster:/etc/sandfleet
      - nats-1-config:/hosts/nats-1
      - nats-2-config:/hosts/nats-2
      - nats-3-config:/hosts/nats-3
      - server-1-config:/hosts/server-1
      - server-2-config:/hosts/server-2

  nats-1:
    <<: *nats
    volumes: ["nats-1-config:/etc/sandfleet:ro", "nats-1:/var/lib/sandfleet"]
  nats-2:
    <<: *nats
    volumes: ["nats-2-config:/etc/sandfleet:ro", "nats-2:/var/lib/sandfleet"]
  nats-3:
    <<: *nats
    volumes: ["nats-3-config:/etc/sandfleet:ro", "nats-3:/var/lib/sandfleet"]

  server-1:
    <<: *server
    volumes: ["server-1-config:/etc/sandfleet:ro"]
    ports: ["127.0.0.1:7420:7420"]
  server-2:
    <<: *server
    volumes: ["server-2-config:/etc/sandfleet:ro"]
    ports: ["127.0.0.1:7430:7420"]

  # It gives the agent what that needs to join, and nothing of the admin's. One that has joined needs no token.
  invite:
    <<: *unprivileged
    entrypoint: [sh, -ec]
    command:
      - |
        cd /etc/sandfleet && . ./admin.env
        cp ca.pem worker.env /var/lib/sandfleet
        timeout 2m sh -c 'until sandfleet token create --role join --ttl 10m >"$$0"; do sleep 1; done' \
            /var/lib/sandfleet/join-token
    volumes: ["cluster:/etc/sandfleet:ro", "invitation:/var/lib/sandfleet"]
    # It does not wait for their health, which podman checks only where there is systemd.
    depends_on: [server-1, server-2]

  agent:
    <<: *image
    # It makes namespaces, mounts and cgroups. Its sandboxes get none of these rights.
    privileged: true
    user: "0:0"
    # podman's default is 2,048 for all sandboxes together. Each has a limit of its own.
    pids_limit: -1
    # CRIU keeps in /run what it has learnt of the kernel.
    tmpfs: [/run, "/tmp:mode=1777"]
    entrypoint: [sh, -ec]
    command:
      - |
        . /etc/sandfleet/worker.env
        export SANDFLEET_JOIN_TOKEN="$$(cat /etc/sandfleet/join-token)"
        exec sandfleet agent --id worker-1 --data /var/lib/sandfleet --volumes /srv/volumes --drain-on-stop 1m
    # Sandboxes end with the container, so the agent drains first.
    stop_grace_period: 75s
    volumes: ["invitation:/etc/sandfleet:ro", "agent:/var/lib/sandfleet", "volumes:/srv/volumes"]
    depends_on:
      invite: {condition: service_completed_successfully}
    restart: unless-stopped

  cli:
    <<: *unprivileged
    profiles: [cli]
    entrypoint: [sh, -ec, '. /etc/sandfleet/admin.env; exec sandfleet "$$@"', sh]
    volumes: ["cluster:/etc/sandfleet:ro"]

volumes:
  agent:
  cluster:
  invitation:
  nats-1:
  nats-1-config:
  nats-2:
  nats-2-config:
  nats-3:
  nats-3-config:
  server-1-config:
  server-2-config:
  volumes:

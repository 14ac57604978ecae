#cloud-config
# Makes a Debian or Ubuntu machine a worker. Fill it in with envsubst, as docs/deployment.md shows. EC2 takes 16 KiB.
# Whoever can read the machine's user data has the join token, so keep that short-lived. Sandboxes cannot.

write_files:
  - path: /etc/sandfleet/ca.pem
    encoding: b64
    content: "${CA_BASE64}"
  - path: /etc/sandfleet/worker.env
    encoding: b64
    content: "${WORKER_ENV_BASE64}"
  - path: /etc/sandfleet/agent.env
    permissions: "0600"
    content: |
      SANDFLEET_JOIN_TOKEN=${SANDFLEET_JOIN_TOKEN}
      AGENT_OPTIONS=${AGENT_OPTIONS}

runcmd:
  - |
    set -e
    curl --fail --silent --show-error --location --retry 8 --retry-all-errors --output /root/sandfleet.deb '${PACKAGE_URL}'
    echo '${PACKAGE_SHA256}  /root/sandfleet.deb' | sha256sum --check
    export DEBIAN_FRONTEND=noninteractive
    install_packages() {
        apt-get install --yes --no-remove --no-install-recommends --option DPkg::Lock::Timeout=120 \
            /root/sandfleet.deb bubblewrap ca-certificates e2fsprogs runc slirp4netns
    }
    # An image that has them all needs no mirror. At a first boot, the system's own updates may hold apt's locks.
    for attempt in 1 2 3 4 5; do
        install_packages && break
        apt-get update || sleep 10
    done
    # It lets the agent run images, and fails if the package is not installed by now.
    install -D -m 644 -t /etc/systemd/system/sandfleet-agent.service.d /usr/share/sandfleet/images.conf
    systemctl daemon-reload
    systemctl enable --now --no-block sandfleet-agent

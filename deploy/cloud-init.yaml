#cloud-config
# Makes a Debian machine a worker. Fill it in with envsubst, as docs/deployment.md shows.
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
    # An image that has bubblewrap need not wait for apt.
    dpkg --install /root/sandfleet.deb || { apt-get update && apt-get --yes --fix-broken install; }
    systemctl enable --now --no-block sandfleet-agent

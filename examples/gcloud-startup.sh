#!/bin/sh
# The startup script for the instance templates of gcloud-executor.toml. Compute Engine runs it at every boot.
set -eu
umask 077
# The executor adds this key a moment after it has made the machine. Until then the answer is 404.
curl --fail --silent --show-error --retry 150 --retry-delay 2 --retry-all-errors --header 'Metadata-Flavor: Google' \
    --output /etc/sandfleet/agent.env \
    http://metadata.google.internal/computeMetadata/v1/instance/attributes/sandfleet-agent-env
systemctl enable --now --no-block sandfleet-agent

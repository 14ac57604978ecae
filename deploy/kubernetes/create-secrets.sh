#!/usr/bin/env bash
# Runs `sandfleet init` for the names that the manifests give the hosts, and puts each host's files into the
# cluster of kubectl's context. The authority's key stays in FOLDER. Run it again to renew the certificates.
#     create-secrets.sh FOLDER
set -euo pipefail
folder=${1:?name a folder for sandfleet init, outside the checkout}

# A server-side apply keeps no second copy of a secret in an annotation.
put() { kubectl create "$@" --dry-run=client --output=yaml | kubectl apply --server-side --filename=-; }

sandfleet init "$folder" --node=nats-{0,1,2}.nats.sandfleet.svc --server=api.sandfleet.svc >/dev/null
kubectl apply --filename="$(dirname "$0")/namespaces.yaml"
for node in nats-{0,1,2}; do
    put secret generic "$node" --namespace=sandfleet --from-file="$folder/nats-$node-nats-sandfleet-svc-4222"
done
put secret generic server --namespace=sandfleet --from-file="$folder/server-api-sandfleet-svc-7420"
put configmap worker --namespace=sandfleet-workers --from-file="$folder"/{ca.pem,worker.env}

{{- /* Refuses what would lose data or break another program, before anything is changed. */ -}}

{{- if eq (include "sandfleet.workers" .) .Release.Namespace }}
{{- fail "workers.namespace is the release's own, where agents could be given the fleet's secrets: name another" }}
{{- end }}

{{- with lookup "v1" "ConfigMap" .Release.Namespace "sandfleet-fleet" }}
{{- if ne .data.nodes (toString $.Values.nats.replicas) }}
{{- fail (printf "this fleet's log is kept by %s NATS nodes: set nats.replicas=%s, or restore a backup into a new release in another namespace" .data.nodes .data.nodes) }}
{{- end }}
{{- if ne .data.region $.Values.region }}
{{- fail (printf "this fleet's log is that of region %s: set region=%s" .data.region .data.region) }}
{{- end }}
{{- end }}

{{- if and (lookup "v1" "Secret" .Release.Namespace "server") (not (lookup "v1" "Secret" .Release.Namespace "sandfleet-authority")) }}
{{- fail (printf "namespace %s has a Secret named server, and none named sandfleet-authority. If it is a fleet's, run: kubectl create secret generic sandfleet-authority --namespace %s --from-file FOLDER/authority.json. Otherwise choose another namespace" .Release.Namespace .Release.Namespace) }}
{{- end }}

{{- if and .Values.sandboxApi.enabled (lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" "sandboxes.agents.x-k8s.io") }}
{{- fail "this cluster has the CRDs of agents.x-k8s.io, whose objects the Sandbox API would hide: remove them, or set sandboxApi.enabled=false" }}
{{- end }}

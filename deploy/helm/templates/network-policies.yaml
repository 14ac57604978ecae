{{- /* What is not allowed here reaches no Pod. A kubelet's probes and forwarded ports always do. */ -}}
{{- if .Values.networkPolicies.enabled }}
{{- $metrics := list }}
{{- with .Values.networkPolicies.monitoring }}
{{- $metrics = list (dict "ports" (list (dict "port" "metrics")) "from" .) }}
{{- end }}
{{- /* These take TLS and a credential. */}}
{{- $https := dict "ports" (list (dict "port" "https")) }}
{{- $clients := dict "ports" (list (dict "port" "client")) }}
{{- $peers := dict "podSelector" (dict "matchLabels" (include "sandfleet.selector" "nats" | printf "labels: %s" | fromYaml).labels) }}
{{- $routes := dict "ports" (list (dict "port" "route")) "from" (list $peers) }}

{{- $own := dict "nats" (list $clients $routes) "server" (list $https) "sandbox-api" (prepend $metrics $https) "setup" list }}
{{- range $pool, $_ := .Values.executors }}
{{- $_ := set $own (printf "executor-%s" $pool) $metrics }}
{{- end }}
{{- range $namespace, $policies := dict .Release.Namespace $own (include "sandfleet.workers" .) (dict "agent" $metrics "machine" $metrics) }}
{{- range $component, $rules := $policies }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "sandfleet.metadata" (list $ $component $namespace) }}
spec:
  podSelector:
    matchLabels: {{ include "sandfleet.selector" $component }}
  policyTypes: [Ingress]
  {{- with $rules }}
  ingress: {{ toJson . }}
  {{- end }}
{{- end }}
{{- end }}
{{- end }}

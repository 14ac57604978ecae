{{- $part := .Values.agent -}}
{{- $workers := include "sandfleet.workers" . -}}
{{- if .Values.workers.createNamespace }}
apiVersion: v1
kind: Namespace
{{ include "sandfleet.metadata" (list . $workers "") }}
    pod-security.kubernetes.io/enforce: privileged
  # Deleting it would end every sandbox, and whatever else was put there.
  annotations: {helm.sh/resource-policy: keep}
{{- end }}
{{- if $part.enabled }}
---
apiVersion: apps/v1
kind: DaemonSet
{{ include "sandfleet.metadata" (list . "agent" $workers) }}
spec:
  updateStrategy: {{ toJson $part.updateStrategy }}
  {{- if ne $part.updateStrategy.type "OnDelete" }}
  # An agent's probe passes before it has tried its drivers and joined.
  minReadySeconds: 30
  {{- end }}
  selector:
    matchLabels: {{ include "sandfleet.selector" "agent" }}
  template:
    metadata:
      labels: {{ include "sandfleet.selector" "agent" }}
      {{- with $part.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      {{- /* A worker's id has no dots. */}}
      {{- $command := list "sh" "-ec" "exec sandfleet agent --id \"`echo \"$NODE_NAME\" | tr . -`\" \"$@\"" "sh" (printf "--pool=%s" $part.pool) }}
      {{- $data := dict "hostPath" (dict "path" $part.hostPath "type" "DirectoryOrCreate") }}
      {{- include "sandfleet.agentPod" (list . $part "sandfleet/worker" "join" $data $command) | nindent 6 }}
{{- end }}

{{- /* files/setup.py, and its rights. It is no hook, so that it also works through `helm template`. */ -}}
{{- $workers := include "sandfleet.workers" . }}
{{- $secrets := list "sandfleet-authority" "sandfleet-admin" "server" "sandbox-api" "sandfleet-sandbox-api" "nats-0" "nats-1" "nats-2" }}
{{- $deployments := list "server" "sandbox-api" }}
{{- $joins := list "join" }}
{{- $pools := dict }}
{{- range $pool, $machines := .Values.executors }}
{{- $secrets = append $secrets (printf "sandfleet-executor-%s" $pool) }}
{{- $deployments = append $deployments (printf "executor-%s" $pool) }}
{{- $joins = append $joins (printf "join-%s" $pool) }}
{{- $_ := set $pools $pool ($machines.settings | default dict) }}
{{- end }}
{{- $apiServices := list }}
{{- range include "sandfleet.apiGroups" . | fromJsonArray }}
{{- if $.Values.sandboxApi.enabled }}
{{- $apiServices = append $apiServices (printf "v1beta1.%s" .) }}
{{- end }}
{{- end }}
{{- $agentPool := ternary .Values.agent.pool "" .Values.agent.enabled }}
{{- $release := dict "namespace" .Release.Namespace "workers" $workers "region" .Values.region "nodes" .Values.nats.replicas "agent_pool" $agentPool "pools" $pools "api_services" $apiServices }}

{{- define "sandfleet.setupJob" }}
{{- $root := index . 0 }}
{{- $part := $root.Values.setup -}}
backoffLimit: 20
template:
  metadata:
    labels: {{ include "sandfleet.selector" "setup" }}
    {{- with $part.podAnnotations }}
    annotations: {{ toJson . }}
    {{- end }}
  spec:
    {{- include "sandfleet.restrictedPod" (list $root $part) | nindent 4 }}
    serviceAccountName: setup
    restartPolicy: OnFailure
    containers:
      - name: setup
        {{- include "sandfleet.restrictedContainer" (list $root $part) | nindent 8 }}
        command: [python3, /etc/setup/setup.py, {{ index . 1 }}]
        env:
          - {name: RELEASE, value: {{ index . 2 | toJson | replace "$" "$$" | quote }}}
          {{- include "sandfleet.more" $part.env | nindent 10 }}
        volumeMounts:
          - {name: setup, mountPath: /etc/setup, readOnly: true}
          - {name: tmp, mountPath: /tmp}
          {{- include "sandfleet.more" $part.volumeMounts | nindent 10 }}
    volumes:
      - {name: setup, configMap: {name: setup}}
      # The authority's key touches no disk of the node.
      - {name: tmp, emptyDir: {medium: Memory}}
      {{- include "sandfleet.more" $part.volumes | nindent 6 }}
{{- end }}

{{- $script := .Files.Get "files/setup.py" }}
{{- $job := include "sandfleet.setupJob" (list . "install" $release) }}
apiVersion: v1
kind: ConfigMap
{{ include "sandfleet.metadata" (list . "setup" .Release.Namespace) }}
data:
  setup.py: |
    {{- nindent 4 $script }}
---
# A Job cannot be changed, so each has a name of its own.
apiVersion: batch/v1
kind: Job
{{ include "sandfleet.metadata" (list . (printf "setup-%d-%s" .Release.Revision (cat $job $script | sha256sum | trunc 8)) .Release.Namespace) }}
spec:
  {{- nindent 2 $job }}
---
apiVersion: batch/v1
kind: CronJob
{{ include "sandfleet.metadata" (list . "renew" .Release.Namespace) }}
spec:
  schedule: {{ quote .Values.setup.schedule }}
  concurrencyPolicy: Replace
  successfulJobsHistoryLimit: 1
  jobTemplate:
    spec:
      {{- include "sandfleet.setupJob" (list . "renew" $release) | nindent 6 }}
---
apiVersion: v1
kind: ServiceAccount
{{ include "sandfleet.metadata" (list . "setup" .Release.Namespace) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "sandfleet.metadata" (list . "setup" .Release.Namespace) }}
rules:
  - {apiGroups: [""], resources: [secrets, configmaps], verbs: [create]}
  - {apiGroups: [""], resources: [secrets], resourceNames: {{ toJson $secrets }}, verbs: [get, patch]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [sandfleet-fleet], verbs: [get, patch]}
  # To restart what has a new certificate or token.
  - {apiGroups: [apps], resources: [deployments], resourceNames: {{ toJson $deployments }}, verbs: [patch]}
  - {apiGroups: [apps], resources: [statefulsets], resourceNames: [nats], verbs: [patch]}
---
{{ include "sandfleet.binding" (list . "setup" .Release.Namespace "Role" "setup" "setup") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "sandfleet.metadata" (list . "setup" $workers) }}
rules:
  - {apiGroups: [""], resources: [secrets, configmaps], verbs: [create]}
  - {apiGroups: [""], resources: [secrets], resourceNames: {{ toJson $joins }}, verbs: [get, patch]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [worker], verbs: [get, patch]}
---
{{ include "sandfleet.binding" (list . "setup" $workers "Role" "setup" "setup") }}
{{- with $apiServices }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "sandfleet.metadata" (list $ "sandfleet:setup" "") }}
rules:
  - {apiGroups: [apiregistration.k8s.io], resources: [apiservices], resourceNames: {{ toJson . }}, verbs: [patch]}
---
{{ include "sandfleet.binding" (list $ "sandfleet:setup" "" "ClusterRole" "sandfleet:setup" "setup") }}
{{- end }}

{{- $part := .Values.executor -}}
{{- $workers := include "sandfleet.workers" . -}}
{{- if .Values.executors }}
apiVersion: v1
kind: ServiceAccount
{{ include "sandfleet.metadata" (list . "executor" .Release.Namespace) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "sandfleet.metadata" (list . "executor" $workers) }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [create, get, list, delete]}
---
{{ include "sandfleet.binding" (list . "executor" $workers "Role" "executor" "executor") }}
{{- end }}

{{- range $pool, $machines := .Values.executors }}
{{- $name := printf "executor-%s" $pool }}
{{- $annotations := deepCopy ($machines.podAnnotations | default dict) }}
{{- with $machines.unschedulableTimeout }}
{{- $_ := set $annotations "sandfleet/unschedulable-timeout" . }}
{{- end }}
{{- $metadata := dict "namespace" $workers "annotations" $annotations "labels" (dict "app.kubernetes.io/name" "sandfleet" "app.kubernetes.io/component" "machine") }}
{{- $spec := include "sandfleet.agentPod" (list $ $machines "sandfleet/machines" (printf "join-%s" $pool) (dict "emptyDir" dict) (list "sandfleet" "agent")) }}
{{- $pod := printf "apiVersion: v1\nkind: Pod\nmetadata: %s\nspec:%s\n" (toJson $metadata) (nindent 2 $spec) }}
---
apiVersion: v1
kind: ConfigMap
{{ include "sandfleet.metadata" (list $ $name $.Release.Namespace) }}
data:
  pod.yaml: |
    {{- nindent 4 $pod }}
---
apiVersion: apps/v1
kind: Deployment
{{ include "sandfleet.metadata" (list $ $name $.Release.Namespace) }}
spec:
  # A pool has one executor.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{ include "sandfleet.selector" $name }}
  template:
    metadata:
      labels: {{ include "sandfleet.selector" $name }}
      annotations: {{ merge (dict "sandfleet/pod" (sha256sum $pod)) ($part.podAnnotations | default dict) | toJson }}
    spec:
      {{- include "sandfleet.restrictedPod" (list $ $part) | nindent 6 }}
      serviceAccountName: executor
      containers:
        - name: executor
          {{- include "sandfleet.restrictedContainer" (list $ $part) | nindent 10 }}
          command: [sandfleet, executor, --provider=kubernetes, --pool={{ $pool }}, --config=/etc/executor/pod.yaml]
          env:
            {{- include "sandfleet.clientEnv" $ | nindent 12 }}
            - {name: SANDFLEET_NATS, value: {{ include "sandfleet.nats" $ | quote }}}
            - {name: SANDFLEET_TOKEN, valueFrom: {secretKeyRef: {name: sandfleet-{{ $name }}, key: token}}}
            {{- include "sandfleet.more" $part.env | nindent 12 }}
          ports:
            - {name: metrics, containerPort: 7421}
          readinessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          volumeMounts:
            - {name: fleet, mountPath: /etc/sandfleet, readOnly: true}
            - {name: pod, mountPath: /etc/executor, readOnly: true}
            {{- include "sandfleet.more" $part.volumeMounts | nindent 12 }}
      volumes:
        - {name: fleet, configMap: {name: sandfleet-fleet}}
        - {name: pod, configMap: {name: {{ $name }}}}
        {{- include "sandfleet.more" $part.volumes | nindent 8 }}
{{- end }}

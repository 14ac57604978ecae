{{/* Where a helper takes a list, that is the chart's root and then its own arguments. */}}

{{- define "sandfleet.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "sandfleet.workers" -}}
{{ .Values.workers.namespace | default (printf "%s-workers" .Release.Namespace) }}
{{- end }}

{{- define "sandfleet.url" -}}
https://api.{{ .Release.Namespace }}.svc:7420
{{- end }}

{{- define "sandfleet.nats" -}}
{{- range $number := until (int .Values.nats.replicas) -}}
{{ if $number }},{{ end }}tls://nats-{{ $number }}.nats.{{ $.Release.Namespace }}.svc:4222
{{- end -}}
{{- end }}

{{- define "sandfleet.apiGroups" -}}
["agents.x-k8s.io", "extensions.agents.x-k8s.io"]
{{- end }}

{{/* A component's name. Pods have only these labels, so that a new chart restarts none by itself. */}}
{{- define "sandfleet.selector" -}}
{app.kubernetes.io/name: sandfleet, app.kubernetes.io/component: {{ . }}}
{{- end }}

{{/* The object's name, and its namespace, which is empty for an object of the whole cluster. */}}
{{- define "sandfleet.metadata" -}}
{{- $root := index . 0 -}}
metadata:
  name: {{ index . 1 | quote }}
  {{- with index . 2 }}
  namespace: {{ quote . }}
  {{- end }}
  labels:
    app.kubernetes.io/name: sandfleet
    app.kubernetes.io/instance: {{ quote $root.Release.Name }}
    app.kubernetes.io/version: {{ quote $root.Chart.AppVersion }}
    app.kubernetes.io/managed-by: {{ $root.Release.Service }}
{{- end }}

{{/* A list's items, to follow the chart's own. */}}
{{- define "sandfleet.more" -}}
{{ with . }}{{ toYaml . }}{{ end }}
{{- end }}

{{/* A part's values. */}}
{{- define "sandfleet.pod" -}}
{{- $root := index . 0 -}}
enableServiceLinks: false
{{- with $root.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $key, $value := pick (index . 1) "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
{{- if $value }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{/* A part's values. */}}
{{- define "sandfleet.container" -}}
{{- $root := index . 0 -}}
{{- $part := index . 1 -}}
image: {{ $part.image | default (include "sandfleet.image" $root) | quote }}
imagePullPolicy: {{ $root.Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
{{- range $key, $value := pick $part "resources" "envFrom" }}
{{- if $value }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{- define "sandfleet.restrictedPod" -}}
{{ include "sandfleet.pod" . }}
securityContext:
  runAsNonRoot: true
  runAsUser: 7420
  runAsGroup: 7420
  fsGroup: 7420
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "sandfleet.restrictedContainer" -}}
{{ include "sandfleet.container" . }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* A component's name, and what to do if its Pods cannot be on different nodes. */}}
{{- define "sandfleet.spread" -}}
topologySpreadConstraints:
  {{- range $key, $otherwise := dict "kubernetes.io/hostname" (index . 1) "topology.kubernetes.io/zone" "ScheduleAnyway" }}
  - topologyKey: {{ $key }}
    maxSkew: 1
    whenUnsatisfiable: {{ $otherwise }}
    nodeTaintsPolicy: Honor
    labelSelector:
      matchLabels: {{ include "sandfleet.selector" (index $ 0) }}
  {{- end }}
{{- end }}

{{/* A component's name. */}}
{{- define "sandfleet.budget" -}}
{{- $root := index . 0 -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "sandfleet.metadata" (list $root (index . 1) $root.Release.Namespace) }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{ include "sandfleet.selector" (index . 1) }}
{{- end }}

{{/* The binding's name and namespace, the role's kind and name, and the account. */}}
{{- define "sandfleet.binding" -}}
{{- $root := index . 0 -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ if index . 2 }}RoleBinding{{ else }}ClusterRoleBinding{{ end }}
{{ include "sandfleet.metadata" (slice . 0 3) }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ index . 3 }}, name: {{ index . 4 | quote }}}
subjects:
  - {kind: ServiceAccount, name: {{ index . 5 }}, namespace: {{ quote $root.Release.Namespace }}}
{{- end }}

{{/* Variables for whatever is a client of the fleet, and has its authority's certificate in /etc/sandfleet. */}}
{{- define "sandfleet.clientEnv" -}}
- {name: SANDFLEET_REGION, value: {{ quote .Values.region }}}
- {name: SANDFLEET_CA_FILE, value: /etc/sandfleet/ca.pem}
- {name: SANDFLEET_LOG_FORMAT, value: json}
- {name: SANDFLEET_METRICS_LISTEN, value: "0.0.0.0:7421"}
{{- end }}

{{/*
The spec of an agent's Pod: a part's values, the key of its nodes' label and taint, its join token's Secret, its data
volume, and its command.
*/}}
{{- define "sandfleet.agentPod" -}}
{{- $root := index . 0 -}}
{{- $part := deepCopy (index . 1) -}}
{{- $_ := set $part "nodeSelector" ($part.nodeSelector | default (dict (index . 2) "true")) -}}
{{- $_ = set $part "tolerations" (prepend ($part.tolerations | default list) (dict "key" (index . 2) "operator" "Exists")) -}}
{{- $drain := int ($part.drainSeconds | default $root.Values.agent.drainSeconds) -}}
{{ include "sandfleet.pod" (list $root $part) }}
automountServiceAccountToken: false
# The drain, and time to clear up.
terminationGracePeriodSeconds: {{ add $drain 30 }}
containers:
  - name: agent
    {{- include "sandfleet.container" (list $root $part) | nindent 4 }}
    command: {{ toJson (index . 5) }}
    args: {{ concat (list "--data=/var/lib/sandfleet" (printf "--drain-on-stop=%ds" $drain)) ($part.args | default list) | toJson }}
    env:
      {{- include "sandfleet.clientEnv" $root | nindent 6 }}
      - {name: SANDFLEET_NATS, value: {{ include "sandfleet.nats" $root | quote }}}
      - {name: SANDFLEET_JOIN_TOKEN, valueFrom: {secretKeyRef: {name: {{ index . 3 }}, key: token}}}
      - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
      {{- include "sandfleet.more" $part.env | nindent 6 }}
    ports:
      - {name: metrics, containerPort: 7421}
    readinessProbe:
      httpGet: {path: /healthz, port: metrics}
      timeoutSeconds: 5
    # A restart ends every sandbox, so this one waits five minutes.
    livenessProbe:
      httpGet: {path: /healthz, port: metrics}
      periodSeconds: 30
      timeoutSeconds: 20
      failureThreshold: 10
    # It makes namespaces, mounts and cgroups. Its sandboxes get none of these rights.
    securityContext:
      privileged: true
      runAsUser: 0
      runAsGroup: 0
      readOnlyRootFilesystem: true
    volumeMounts:
      - {name: worker, mountPath: /etc/sandfleet, readOnly: true}
      - {name: data, mountPath: /var/lib/sandfleet}
      - {name: run, mountPath: /run}
      - {name: tmp, mountPath: /tmp}
      {{- include "sandfleet.more" $part.volumeMounts | nindent 6 }}
volumes:
  - {name: worker, configMap: {name: worker}}
  - {{ merge (dict "name" "data") (index . 4) | toJson }}
  - {name: run, emptyDir: {}}
  - {name: tmp, emptyDir: {}}
  {{- include "sandfleet.more" $part.volumes | nindent 2 }}
{{- end }}

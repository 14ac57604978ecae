{{- $part := .Values.sandboxApi -}}
{{- if $part.enabled }}
{{- range include "sandfleet.apiGroups" . | fromJsonArray }}
---
# The setup Job adds caBundle.
apiVersion: apiregistration.k8s.io/v1
kind: APIService
{{ include "sandfleet.metadata" (list $ (printf "v1beta1.%s" .) "") }}
spec:
  group: {{ . }}
  version: v1beta1
  groupPriorityMinimum: 1000
  versionPriority: 100
  service: {name: sandbox-api, namespace: {{ quote $.Release.Namespace }}, port: 443}
{{- end }}
---
apiVersion: v1
kind: Service
{{ include "sandfleet.metadata" (list . "sandbox-api" .Release.Namespace) }}
spec:
  selector: {{ include "sandfleet.selector" "sandbox-api" }}
  ports:
    - {name: https, port: 443, targetPort: https}
---
# The Python client forwards a port to this name. Only such a connection may go without TLS.
apiVersion: v1
kind: Service
{{ include "sandfleet.metadata" (list . "sandbox-router-svc" .Release.Namespace) }}
spec:
  selector: {{ include "sandfleet.selector" "sandbox-api" }}
  ports:
    - {name: router, port: 8080, targetPort: https}
---
apiVersion: apps/v1
kind: Deployment
{{ include "sandfleet.metadata" (list . "sandbox-api" .Release.Namespace) }}
spec:
  replicas: {{ $part.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{ include "sandfleet.selector" "sandbox-api" }}
  template:
    metadata:
      labels: {{ include "sandfleet.selector" "sandbox-api" }}
      {{- with $part.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      {{- include "sandfleet.restrictedPod" (list . $part) | nindent 6 }}
      {{- include "sandfleet.spread" (list "sandbox-api" "ScheduleAnyway") | nindent 6 }}
      serviceAccountName: sandbox-api
      containers:
        - name: sandbox-api
          {{- include "sandfleet.restrictedContainer" (list . $part) | nindent 10 }}
          command: [sandfleet, kubernetes]
          args:
            - --in-cluster
            - --listen=0.0.0.0:7443
            - --tls-cert=/etc/tls/cert.pem
            - --tls-key=/etc/tls/key.pem
            {{- with $part.namespaces }}
            - {{ join "," . | printf "--namespaces=%s" | quote }}
            {{- end }}
          env:
            {{- include "sandfleet.clientEnv" . | nindent 12 }}
            - {name: SANDFLEET_URL, value: {{ include "sandfleet.url" . | quote }}}
            - {name: SANDFLEET_TOKEN, valueFrom: {secretKeyRef: {name: sandfleet-sandbox-api, key: token}}}
            {{- include "sandfleet.more" $part.env | nindent 12 }}
          ports:
            - {name: https, containerPort: 7443}
            - {name: metrics, containerPort: 7421}
          startupProbe:
            httpGet: {scheme: HTTPS, path: /livez, port: https}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {scheme: HTTPS, path: /livez, port: https}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {scheme: HTTPS, path: /readyz, port: https}
            periodSeconds: 5
            timeoutSeconds: 5
          # It serves on while the Service takes it out.
          lifecycle:
            preStop:
              sleep: {seconds: 5}
          volumeMounts:
            - {name: fleet, mountPath: /etc/sandfleet, readOnly: true}
            - {name: tls, mountPath: /etc/tls, readOnly: true}
            {{- include "sandfleet.more" $part.volumeMounts | nindent 12 }}
      volumes:
        - {name: fleet, configMap: {name: sandfleet-fleet}}
        - {name: tls, secret: {secretName: sandbox-api, defaultMode: 0440}}
        {{- include "sandfleet.more" $part.volumes | nindent 8 }}
---
{{ include "sandfleet.budget" (list . "sandbox-api") }}
---
apiVersion: v1
kind: ServiceAccount
{{ include "sandfleet.metadata" (list . "sandbox-api" .Release.Namespace) }}
---
# It asks the cluster who may do what, and reads the front proxy's authority.
{{ include "sandfleet.binding" (list . "sandfleet:sandbox-api" "" "ClusterRole" "system:auth-delegator" "sandbox-api") }}
---
{{ include "sandfleet.binding" (list . "sandfleet:sandbox-api" "kube-system" "Role" "extension-apiserver-authentication-reader" "sandbox-api") }}
---
# It keeps objects out of a namespace that is gone or going, and that namespace's end from the tenant's other sandboxes.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "sandfleet.metadata" (list . "sandfleet:namespace-reader" "") }}
rules:
  - {apiGroups: [""], resources: [namespaces], verbs: [get]}
---
{{ include "sandfleet.binding" (list . "sandfleet:namespace-reader" "" "ClusterRole" "sandfleet:namespace-reader" "sandbox-api") }}
{{- range $role, $verbs := dict "view" (list "get" "list" "watch") "edit" (list "get" "list" "watch" "create" "update" "patch" "delete" "deletecollection") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "sandfleet.metadata" (list $ (printf "sandfleet:%s" $role) "") }}
    {{- if $part.aggregateRoles }}
    rbac.authorization.k8s.io/aggregate-to-{{ $role }}: "true"
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
    {{- end }}
rules:
  - {apiGroups: [agents.x-k8s.io], resources: [sandboxes], verbs: {{ toJson $verbs }}}
  - apiGroups: [extensions.agents.x-k8s.io]
    resources: [sandboxclaims, sandboxtemplates, sandboxwarmpools, sandboxwarmpools/scale]
    verbs: {{ toJson $verbs }}
  {{- if eq $role "edit" }}
  - {apiGroups: [agents.x-k8s.io], resources: [sandboxes/exec], verbs: [create]}
  {{- end }}
{{- end }}
{{- end }}

{{- $part := .Values.server -}}
apiVersion: v1
kind: Service
{{ include "sandfleet.metadata" (list . "api" .Release.Namespace) }}
spec:
  selector: {{ include "sandfleet.selector" "server" }}
  ports:
    - {name: https, port: 7420, targetPort: https}
---
apiVersion: v1
kind: ConfigMap
{{ include "sandfleet.metadata" (list . "settings" .Release.Namespace) }}
data:
  sandfleet.toml: {{ toJson $part.settings }}
---
# It has no rights in the cluster. A cloud's role for S3 can be tied to it.
apiVersion: v1
kind: ServiceAccount
{{ include "sandfleet.metadata" (list . "server" .Release.Namespace) }}
  {{- with $part.serviceAccountAnnotations }}
  annotations: {{ toJson . }}
  {{- end }}
automountServiceAccountToken: false
---
apiVersion: apps/v1
kind: Deployment
{{ include "sandfleet.metadata" (list . "server" .Release.Namespace) }}
spec:
  replicas: {{ $part.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{ include "sandfleet.selector" "server" }}
  template:
    metadata:
      labels: {{ include "sandfleet.selector" "server" }}
      annotations: {{ merge (dict "sandfleet/settings" (sha256sum $part.settings)) ($part.podAnnotations | default dict) | toJson }}
    spec:
      {{- include "sandfleet.restrictedPod" (list . $part) | nindent 6 }}
      {{- include "sandfleet.spread" (list "server" "ScheduleAnyway") | nindent 6 }}
      serviceAccountName: server
      # The pause below, and 30 s to hand over.
      terminationGracePeriodSeconds: 40
      containers:
        - name: server
          {{- include "sandfleet.restrictedContainer" (list . $part) | nindent 10 }}
          command: [sh, /etc/sandfleet/server/start]
          args: [--name, "$(POD_NAME)", --config, /etc/sandfleet/settings/sandfleet.toml]
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: SANDFLEET_LOG_FORMAT, value: json}
            {{- include "sandfleet.more" $part.env | nindent 12 }}
          ports:
            - {name: https, containerPort: 7420}
          # It may wait 15 minutes for NATS.
          startupProbe:
            httpGet: {scheme: HTTPS, path: /healthz, port: https}
            periodSeconds: 5
            failureThreshold: 180
          # Not /readyz: when NATS has lost its quorum, a running server has the newest copy of the state.
          livenessProbe:
            httpGet: {scheme: HTTPS, path: /healthz, port: https}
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
            - {name: server, mountPath: /etc/sandfleet/server, readOnly: true}
            - {name: settings, mountPath: /etc/sandfleet/settings, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- include "sandfleet.more" $part.volumeMounts | nindent 12 }}
      volumes:
        - {name: server, secret: {secretName: server, defaultMode: 0440}}
        - {name: settings, configMap: {name: settings}}
        - {name: tmp, emptyDir: {}}
        {{- include "sandfleet.more" $part.volumes | nindent 8 }}
---
{{ include "sandfleet.budget" (list . "server") }}

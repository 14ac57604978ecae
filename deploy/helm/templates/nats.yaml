{{- $part := .Values.nats -}}
apiVersion: v1
kind: Service
{{ include "sandfleet.metadata" (list . "nats" .Release.Namespace) }}
spec:
  clusterIP: None
  # The nodes must find each other before any is ready.
  publishNotReadyAddresses: true
  selector: {{ include "sandfleet.selector" "nats" }}
  ports:
    - {name: client, port: 4222}
    - {name: route, port: 6222}
---
apiVersion: apps/v1
kind: StatefulSet
{{ include "sandfleet.metadata" (list . "nats" .Release.Namespace) }}
spec:
  serviceName: nats
  replicas: {{ $part.replicas }}
  podManagementPolicy: Parallel
  minReadySeconds: 15
  selector:
    matchLabels: {{ include "sandfleet.selector" "nats" }}
  template:
    metadata:
      labels: {{ include "sandfleet.selector" "nats" }}
      {{- with $part.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      {{- include "sandfleet.restrictedPod" (list . $part) | nindent 6 }}
      # Two share a machine only in a cluster that has fewer than three.
      {{- include "sandfleet.spread" (list "nats" "DoNotSchedule") | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: nats
          {{- include "sandfleet.restrictedContainer" (list . $part) | nindent 10 }}
          command: [sh, "/etc/sandfleet/$(POD_NAME)/start", --http_port, "8222"]
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: SANDFLEET_NATS_DATA, value: /var/lib/sandfleet}
            {{- include "sandfleet.more" $part.env | nindent 12 }}
          ports:
            - {name: client, containerPort: 4222}
            - {name: route, containerPort: 6222}
            - {name: probes, containerPort: 8222}
          # It may take 15 minutes to read a long log.
          startupProbe:
            httpGet: {path: "/healthz?js-enabled-only=true", port: probes}
            periodSeconds: 5
            failureThreshold: 180
          livenessProbe:
            httpGet: {path: "/healthz?js-enabled-only=true", port: probes}
            timeoutSeconds: 5
            failureThreshold: 6
          # Ready once its streams have caught up, so that a rollout stops no second node before that.
          readinessProbe:
            httpGet: {path: /healthz, port: probes}
            periodSeconds: 5
            timeoutSeconds: 5
          volumeMounts:
            - {name: data, mountPath: /var/lib/sandfleet}
            {{- range until (int $part.replicas) }}
            - {name: nats-{{ . }}, mountPath: /etc/sandfleet/nats-{{ . }}, readOnly: true}
            {{- end }}
            {{- include "sandfleet.more" $part.volumeMounts | nindent 12 }}
      volumes:
        {{- range until (int $part.replicas) }}
        - {name: nats-{{ . }}, secret: {secretName: nats-{{ . }}, defaultMode: 0440}}
        {{- end }}
        {{- include "sandfleet.more" $part.volumes | nindent 8 }}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $part.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote $part.storage }}}
---
{{ include "sandfleet.budget" (list . "nats") }}

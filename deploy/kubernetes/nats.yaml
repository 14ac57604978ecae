apiVersion: v1
kind: Service
metadata: {name: nats, namespace: sandfleet}
spec:
  clusterIP: None
  # The nodes must find each other before any is ready.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/component: nats}
  ports:
    - {name: client, port: 4222}
    - {name: route, port: 6222}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: nats, namespace: sandfleet}
spec:
  serviceName: nats
  replicas: 3
  podManagementPolicy: Parallel
  minReadySeconds: 15
  selector:
    matchLabels: {app.kubernetes.io/component: nats}
  template:
    metadata:
      labels: {app.kubernetes.io/component: nats}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 7420
        runAsGroup: 7420
        fsGroup: 7420
        seccompProfile: {type: RuntimeDefault}
      # Two nodes on one machine would share its fate.
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app.kubernetes.io/component: nats}
      containers:
        - name: nats
          image: sandfleet
          command: [sh, "/etc/sandfleet/$(POD_NAME)/start", --http_port, "8222"]
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: SANDFLEET_NATS_DATA, value: /var/lib/sandfleet}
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
            timeoutSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/sandfleet}
            - {name: nats-0, mountPath: /etc/sandfleet/nats-0, readOnly: true}
            - {name: nats-1, mountPath: /etc/sandfleet/nats-1, readOnly: true}
            - {name: nats-2, mountPath: /etc/sandfleet/nats-2, readOnly: true}
      volumes:
        - {name: nats-0, secret: {secretName: nats-0, defaultMode: 0440}}
        - {name: nats-1, secret: {secretName: nats-1, defaultMode: 0440}}
        - {name: nats-2, secret: {secretName: nats-2, defaultMode: 0440}}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: nats, namespace: sandfleet}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/component: nats}

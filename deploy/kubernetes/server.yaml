apiVersion: v1
kind: Service
metadata: {name: api, namespace: sandfleet}
spec:
  selector: {app.kubernetes.io/component: server}
  ports:
    - {name: https, port: 7420, targetPort: https}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: server, namespace: sandfleet}
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app.kubernetes.io/component: server}
  template:
    metadata:
      labels: {app.kubernetes.io/component: server}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 7420
        runAsGroup: 7420
        fsGroup: 7420
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/component: server}
      containers:
        - name: server
          image: sandfleet
          command: [sh, /etc/sandfleet/server/start]
          args: [--name, "$(POD_NAME)", --config, /etc/sandfleet/settings/sandfleet.toml]
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: SANDFLEET_LOG_FORMAT, value: json}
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
          # It serves on while the Service takes it out.
          lifecycle:
            preStop:
              sleep: {seconds: 5}
          resources:
            requests: {cpu: "1", memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: server, mountPath: /etc/sandfleet/server, readOnly: true}
            - {name: settings, mountPath: /etc/sandfleet/settings, readOnly: true}
      volumes:
        - {name: server, secret: {secretName: server, defaultMode: 0440}}
        - {name: settings, configMap: {name: settings}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: server, namespace: sandfleet}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/component: server}

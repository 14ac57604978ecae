apiVersion: apps/v1
kind: DaemonSet
metadata: {name: agent, namespace: sandfleet-workers}
spec:
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%}
  selector:
    matchLabels: {app.kubernetes.io/component: agent}
  template:
    metadata:
      labels: {app.kubernetes.io/component: agent}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # An agent offers its whole node, and runs strangers' code there: keep other pods off with the taint.
      nodeSelector: {sandfleet/worker: "true"}
      tolerations:
        - {key: sandfleet/worker, operator: Exists}
      # Sandboxes end with the pod, so the agent drains first. This is --drain-on-stop, and time to clear up.
      terminationGracePeriodSeconds: 930
      containers:
        - name: agent
          image: sandfleet
          command:
            - sh
            - -ec
            # An id has no dots.
            - . /etc/sandfleet/worker.env; exec sandfleet agent --id "`echo "$NODE_NAME" | tr . -`" "$@"
            - sh
          args: [--ca-file, /etc/sandfleet/ca.pem, --data, /var/lib/sandfleet, --drain-on-stop, 15m]
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: SANDFLEET_JOIN_TOKEN, valueFrom: {secretKeyRef: {name: join, key: token}}}
            - {name: SANDFLEET_LOG_FORMAT, value: json}
            - {name: SANDFLEET_METRICS_LISTEN, value: "0.0.0.0:7421"}
          ports:
            - {name: metrics, containerPort: 7421}
          readinessProbe:
            httpGet: {path: /healthz, port: metrics}
          # A restart ends every sandbox, so this one waits five minutes.
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 30
            timeoutSeconds: 20
            failureThreshold: 10
          # With limits, the agent offers that much instead.
          resources:
            requests: {cpu: 500m, memory: 1Gi}
          # It makes namespaces, mounts and cgroups. Its sandboxes get none of these rights.
          securityContext:
            privileged: true
            runAsUser: 0
            runAsGroup: 0
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: worker, mountPath: /etc/sandfleet, readOnly: true}
            - {name: data, mountPath: /var/lib/sandfleet}
      volumes:
        - {name: worker, configMap: {name: worker}}
        # The node's identity and token outlast its pods.
        - {name: data, hostPath: {path: /var/lib/sandfleet-agent, type: DirectoryOrCreate}}

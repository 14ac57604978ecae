# A machine of `sandfleet executor --provider kubernetes`. The executor adds its name, size, flags and join token.
#     kubectl create configmap worker --namespace sandfleet-workers --from-file cluster/ca.pem
apiVersion: v1
kind: Pod
metadata:
  namespace: sandfleet-workers
spec:
  # It runs strangers' code, so give it nodes that run nothing else.
  nodeSelector: {sandfleet/machines: "true"}
  tolerations:
    - {key: sandfleet/machines, operator: Exists}
  containers:
    - name: agent
      image: sandfleet:0.1.0
      args: [agent, --data, /var/lib/sandfleet, --ca-file, /etc/sandfleet/ca.pem]
      env:
        # As in the cluster's worker.env.
        - {name: SANDFLEET_REGION, value: local}
        - {name: SANDFLEET_NATS, value: "tls://10.0.0.1:4222,tls://10.0.0.2:4222,tls://10.0.0.3:4222"}
      # It makes namespaces, mounts and cgroups. Its sandboxes get none of these rights.
      securityContext: {privileged: true, runAsUser: 0, runAsGroup: 0}
      volumeMounts:
        - {name: worker, mountPath: /etc/sandfleet, readOnly: true}
        - {name: data, mountPath: /var/lib/sandfleet}
  volumes:
    - {name: worker, configMap: {name: worker, defaultMode: 0444}}
    - {name: data, emptyDir: {}}

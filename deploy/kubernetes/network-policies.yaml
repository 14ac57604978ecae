# What is not allowed here reaches no pod. A kubelet's probes always do.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: nats, namespace: sandfleet}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: nats}
  policyTypes: [Ingress]
  ingress:
    # It takes TLS and a token.
    - ports: [{port: client}]
    - ports: [{port: route}]
      from:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: nats}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: server, namespace: sandfleet}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: server}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: https}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: agent, namespace: sandfleet-workers}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: agent}
  policyTypes: [Ingress]
  ingress:
    # It takes no token, so only namespaces that you label may ask.
    - ports: [{port: metrics}]
      from:
        - namespaceSelector:
            matchLabels: {sandfleet/monitoring: "true"}

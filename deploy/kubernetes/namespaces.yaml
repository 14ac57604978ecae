apiVersion: v1
kind: Namespace
metadata:
  name: sandfleet
  labels: {pod-security.kubernetes.io/enforce: restricted}
---
# Agents are privileged, so they are kept apart from the control plane's secrets.
apiVersion: v1
kind: Namespace
metadata:
  name: sandfleet-workers
  labels: {pod-security.kubernetes.io/enforce: privileged}

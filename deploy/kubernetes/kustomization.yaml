# The secrets come from create-secrets.sh. Name your own registry and settings in an overlay.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespaces.yaml
  - nats.yaml
  - server.yaml
  - agent.yaml
  - network-policies.yaml
labels:
  - pairs: {app.kubernetes.io/name: sandfleet}
    includeTemplates: true
images:
  - {name: sandfleet, newTag: 0.1.0}
configMapGenerator:
  - {name: settings, namespace: sandfleet, files: [sandfleet.toml]}

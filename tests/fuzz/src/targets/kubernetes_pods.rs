//! What the Kubernetes kinds read: a Pod, a quantity, or a command line of the router's.

const TEMPLATE: &str = r#"{"metadata": {"annotations": {"sandbox.cocoonstack.io/ttl-seconds": "600"}}, "spec": {
    "networkPolicy": {"egress": [{"to": [{"ipBlock": {"cidr": "0.0.0.0/0", "except": ["10.0.0.0/8"]}}]}]},
    "podTemplate": {"spec": {"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "c"}}],
    "containers": [{"name": "a", "image": "b", "args": ["x", "$(B) $$(A)"], "securityContext": {"runAsUser": 1},
    "env": [{"name": "A", "value": "1"}, {"name": "B", "value": "$(A)é"}], "volumeMounts": [{"name": "v", "mountPath": "/v"}],
    "resources": {"limits": {"cpu": 1.5, "memory": "1.5Gi"}}}]}}}}"#;

pub(super) fn seeds() -> Vec<Vec<u8>> {
    [TEMPLATE, "12.5e-3", r#"sh -c 'a "b"' "c\"" d\ e"#].map(Into::into).into()
}

pub(super) fn run(input: &[u8]) -> bool {
    sandfleet_kubernetes::internal::read_all(&String::from_utf8_lossy(input))
}

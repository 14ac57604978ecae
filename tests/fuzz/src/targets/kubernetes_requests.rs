//! What the Kubernetes API reads of a request: a selector, or a body in JSON or YAML, as a patch or an apply.

use sandfleet_kubernetes::internal::{Manager, Selector, apply_json_patch, decode};
use serde_json::{Value, json};

const OBJECT: &str = r#"{"metadata": {"name": "a", "labels": {"k": "v"}},
    "spec": {"env": [{"name": "A", "value": "1"}], "args": ["x"], "replicas": 1}}"#;

pub(super) fn seeds() -> Vec<Vec<u8>> {
    let seeds = [
        OBJECT,
        "spec:\n  env:\n  - &b {name: B, value: '2'}\n  args: [*b]\n",
        r#"[{"op": "copy", "from": "/spec", "path": "/spec/args/-"}, {"op": "remove", "path": "/spec/env/0"}]"#,
        "a.io/k in (v, w),!b,c!=d",
        "metadata.name=a,metadata.namespace!=b",
    ];
    seeds.map(Into::into).into()
}

pub(super) fn run(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let is_selector =
        Selector::default().add_labels(&text).is_ok() | Selector::default().add_fields(&text).is_ok();
    let Ok(body) = decode(input, true) else { return is_selector };
    let object: Value = serde_json::from_str(OBJECT).expect("it is JSON");
    let Some(spec) = body.get("spec") else { return apply_json_patch(object, &body).is_ok() || is_selector };

    let env = json!({"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"]});
    let schema = json!({"properties": {"spec": {"properties": {"env": env}}}});
    let apply = |name, current: &Value, applied: &Value| {
        Manager { name, schema: &schema }
            .apply(current, applied, true)
            .expect("a forced apply has no conflict")
    };
    let applied = json!({"metadata": {"name": "a"}, "spec": spec});
    let once = apply("second", &apply("first", &Value::Null, &object), &applied);
    assert_eq!(apply("second", &once, &applied)["spec"], once["spec"], "applying again changes nothing");
    true
}

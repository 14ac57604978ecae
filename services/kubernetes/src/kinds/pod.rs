//! The `podTemplate` of a Sandbox or a SandboxTemplate, as a claim.

use std::collections::BTreeMap;

use sandfleet_events::{Claim, Driver, Labels, ManifestClaim, Network, PinNeeds, Process, VolumeMount};
use serde_json::Value;

use super::document::annotation;
use super::fields::{Faults, Fields};
use super::{expansion, network, quantity};
use crate::kind::Kind;
use crate::status::Status;

pub const NETWORK_ANNOTATION: &str = "sandfleet/network";
pub const POOL_ANNOTATION: &str = "sandfleet/pool";
/// The router answers for this port itself.
pub const RUNTIME_PORT: u16 = 8888;
const MAX_ENV_BYTES: usize = 64 << 10;
const MAX_ID: u32 = 65_535;
/// So many of the longest labels fit a sandbox's own.
const MAX_LABELS: usize = 42;
const MAX_LABEL_KEY_BYTES: usize = 128;

/// `kind` says which further fields the spec may have. The claim has no lease yet.
pub fn claim_for(kind: Kind, name: &str, namespace: &str, object: &Value) -> Result<ManifestClaim, Status> {
    let faults = Faults::default();
    let mut wanted = ManifestClaim {
        claim: Claim::default(),
        image: String::new(),
        needs: PinNeeds::default(),
        warm_pool: None,
        pull_timeout: None,
    };
    read_annotations(object, &faults, &mut wanted.claim);
    {
        let spec = Fields::new("spec".to_owned(), &object["spec"], &faults);
        spec.only("service", false, "a sandbox has no Service, and is reached through the router");
        spec.never(
            "volumeClaimTemplates",
            "create a sandfleet volume, and name it as a persistentVolumeClaim",
        );
        if kind == Kind::Template {
            spec.accept(&["envVarsInjectionPolicy", "volumeClaimTemplatesPolicy"]);
            network::apply_policy(&spec, &mut wanted.claim);
        } else {
            spec.accept(&["shutdownTime", "shutdownPolicy", "operatingMode"]);
        }
        let template = spec.object("podTemplate");
        wanted.claim.labels = Some(labels_of(object, &template.object("metadata")));
        read_pod(&template.object("spec"), [name, namespace], &mut wanted);
    }
    faults.check(kind, name).map(|()| wanted)
}

/// A misspelt `sandfleet/network` would otherwise leave the network open.
pub fn refuse_unknown_annotations(object: &Value, faults: &Faults) {
    for name in object["metadata"]["annotations"].as_object().into_iter().flat_map(|all| all.keys()) {
        let is_known = [NETWORK_ANNOTATION, POOL_ANNOTATION].contains(&name.as_str());
        if !is_known && name.to_ascii_lowercase().starts_with("sandfleet/") {
            let why = format!("is unknown: write {NETWORK_ANNOTATION} or {POOL_ANNOTATION}");
            faults.add(format!("metadata.annotations[{name}]"), why);
        }
    }
}

fn read_annotations(object: &Value, faults: &Faults, claim: &mut Claim) {
    refuse_unknown_annotations(object, faults);
    let refuse = |name: &str, why: &str| faults.add(format!("metadata.annotations[{name}]"), why);
    if let Some(text) = annotation(object, NETWORK_ANNOTATION) {
        claim.network = text
            .trim()
            .parse::<Network>()
            .map_err(|_| refuse(NETWORK_ANNOTATION, "must be none or outbound"))
            .ok();
    }
    if let Some(text) = annotation(object, POOL_ANNOTATION) {
        claim.pool = text.parse().map_err(|_| refuse(POOL_ANNOTATION, "must be the name of a pool")).ok();
    }
}

/// The sandbox gets them too, for filters and usage, as far as its labels can hold them.
fn labels_of(object: &Value, pod: &Fields<'_>) -> Labels {
    let annotations = pod.pairs("annotations");
    if annotations.iter().any(|(name, _)| [NETWORK_ANNOTATION, POOL_ANNOTATION].contains(name)) {
        pod.refuse("annotations", "sandfleet reads its own only in the object's metadata: put them there");
    }
    let own = object["metadata"]["labels"].as_object().into_iter().flatten();
    let all = own.filter_map(|(key, value)| Some((key.as_str(), value.as_str()?))).chain(pod.pairs("labels"));
    let fitting = all.filter(|(key, _)| key.len() <= MAX_LABEL_KEY_BYTES && !key.starts_with("sandfleet/"));
    Labels::new(fitting.take(MAX_LABELS)).unwrap_or_else(|error| {
        pod.refuse("labels", error);
        Labels::default()
    })
}

fn read_pod(pod: &Fields<'_>, [name, namespace]: [&str; 2], wanted: &mut ManifestClaim) {
    for field in ["hostNetwork", "hostPID", "hostIPC", "hostUsers"] {
        pod.only(field, false, "a sandbox shares nothing with its host");
    }
    pod.only("automountServiceAccountToken", false, "a sandbox has no service account");
    pod.only("schedulerName", "default-scheduler", "sandfleet places every sandbox itself");
    pod.only("enableServiceLinks", false, "a sandbox reaches no Service");
    pod.only("terminationGracePeriodSeconds", 0, "a sandbox is killed at once");
    pod.only("dnsPolicy", "Default", "a sandbox uses its worker's name server");
    pod.only("hostname", "sandbox", "every sandbox has the same host name");
    pod.object("os").only("name", "linux", "a sandbox runs Linux");
    pod.never(
        "initContainers",
        "a sandbox has one container: do that work in its command, or build it into a template",
    );
    pod.never("imagePullSecrets", "sandfleet cannot read the cluster's Secrets: add the image as a template");
    // No worker has a taint, and one container has only itself to share with.
    pod.accept(&["tolerations", "shareProcessNamespace"]);
    wanted.needs.driver = pod.text("runtimeClassName").and_then(|class| {
        let driver = driver_of(class);
        if driver.is_none() {
            pod.refuse("runtimeClassName", "names no driver: use gvisor or kata, or leave it out");
        }
        driver
    });
    let selector =
        pod.pairs("nodeSelector").into_iter().filter(|pair| *pair != ("kubernetes.io/os", "linux"));
    wanted.claim.selector = Labels::new(selector).map_err(|error| pod.refuse("nodeSelector", error)).ok();

    let mut containers = pod.objects("containers");
    if containers.len() != 1 {
        pod.refuse("containers", format_args!("has {}, and a sandbox has exactly one", containers.len()));
        containers.drain(containers.len().min(1)..).for_each(Fields::abandon);
    }
    let Some(container) = containers.pop() else { return };
    container.required_text("name");
    wanted.image = container.required_text("image").trim().to_owned();
    if container.text("imagePullPolicy").is_some_and(|policy| !["Always", "IfNotPresent"].contains(&policy)) {
        container
            .refuse("imagePullPolicy", "an image that is no template is pulled: use IfNotPresent or Always");
    }
    container.only("stdin", false, "the main command has no input");
    container.only("tty", false, "the main command has no terminal");
    check_ports_and_probes(&container);
    read_resources(&container.object("resources"), wanted);
    let claim = &mut wanted.claim;
    let env = env_of(&container, name, namespace);
    let command = command_of(&container, &env);
    match pod.text("restartPolicy") {
        None | Some("Never") => {}
        Some("Always" | "OnFailure") if command.is_empty() => {}
        Some(_) => pod
            .refuse("restartPolicy", "a sandbox ends with its command: set it to \"Never\", or leave it out"),
    }
    claim.command = Some(command);
    claim.env = Some(env.into_iter().collect());
    let volumes = volumes_of(pod, &container);
    let mut process = Process::default();
    process.workdir = container.text("workingDir").map(str::to_owned);
    if process.workdir.as_ref().is_some_and(|path| !path.starts_with('/')) {
        container.refuse("workingDir", "must be an absolute path");
    }
    process.user =
        user_of(&pod.object("securityContext"), &container.object("securityContext"), !volumes.is_empty());
    claim.process = Some(process);
    claim.volumes = Some(volumes);
}

fn driver_of(class: &str) -> Option<Driver> {
    match class {
        "gvisor" => Some(Driver::Runsc),
        _ if class.starts_with("kata") => Some(Driver::Qemu),
        _ => class.parse().ok(),
    }
}

/// A probe holds only if it asks for what the router itself answers while the sandbox runs.
fn check_ports_and_probes(container: &Fields<'_>) {
    let mut runtime_ports = vec![Value::from(RUNTIME_PORT)];
    for port in container.objects("ports") {
        port.only("protocol", "TCP", "the router carries only TCP");
        let (number, name) = (port.number("containerPort", u16::MAX.into()), port.text("name"));
        runtime_ports.extend(name.filter(|_| number == Some(RUNTIME_PORT.into())).map(Value::from));
    }
    for field in ["readinessProbe", "livenessProbe", "startupProbe"] {
        let Some(probe) = container.value(field) else { continue };
        let is_runtimes = |check: &Value| runtime_ports.contains(&check["port"]) && check["host"].is_null();
        let asks_for_root = probe["httpGet"]["path"].as_str().is_none_or(|path| path == "/");
        if !(is_runtimes(&probe["tcpSocket"]) || is_runtimes(&probe["httpGet"]) && asks_for_root) {
            container.refuse(
                field,
                "sandfleet runs no probe: leave it out, and give the template a --ready command",
            );
        }
    }
}

fn read_resources(resources: &Fields<'_>, wanted: &mut ManifestClaim) {
    let (requests, limits) = (resources.object("requests"), resources.object("limits"));
    let read = |name: &'static str, parse: fn(&str) -> Option<u32>, example: &str| {
        let amount = |of: &Fields<'_>| {
            let value = of.value(name)?;
            let amount = value.as_str().map_or_else(|| parse(&value.to_string()), parse);
            if amount.is_none() {
                of.refuse(name, format_args!("is not a usable quantity: write one such as {example}"));
            }
            amount.filter(|&amount| amount > 0)
        };
        let (request, limit) = (amount(&requests), amount(&limits));
        if request.zip(limit).is_some_and(|(request, limit)| request > limit) {
            requests.refuse(name, "must not be more than its limit");
        }
        [request, limit]
    };
    let [request, limit] = read("cpu", quantity::millis, "500m or 2");
    wanted.claim.cpu_millis = request.or(limit);
    wanted.claim.cpu_max_millis = limit;
    // A sandbox is held to the memory that it is promised, so it is promised its limit.
    let [request, limit] = read("memory", quantity::mebibytes, "512Mi or 2Gi");
    wanted.claim.memory_mib = limit.or(request);
    let [request, limit] = read("ephemeral-storage", quantity::mebibytes, "512Mi or 2Gi");
    wanted.needs.min_disk_mib = request;
    wanted.needs.max_disk_mib = limit;
}

fn env_of(container: &Fields<'_>, name: &str, namespace: &str) -> BTreeMap<String, String> {
    let (mut env, mut bytes) = (BTreeMap::new(), 0);
    for variable in container.objects("env") {
        let (own_name, written) =
            (variable.required_text("name"), variable.text("value").unwrap_or_default());
        if own_name.contains(['=', '\0']) {
            variable.refuse("name", "cannot hold '=' or NUL");
        }
        let source = variable.object("valueFrom");
        for field in ["secretKeyRef", "configMapKeyRef"] {
            source.never(
                field,
                "sandfleet cannot read the cluster's objects: give the value, which is stored encrypted",
            );
        }
        let reference = source.object("fieldRef");
        reference.accept(&["apiVersion"]);
        let value = match reference.text("fieldPath") {
            // Each variable can double the one before it, so the sum is checked on the way.
            None if bytes > MAX_ENV_BYTES => None,
            None => expansion::expand(written, &env),
            Some("metadata.name") => Some(name.to_owned()),
            Some("metadata.namespace") => Some(namespace.to_owned()),
            Some(_) => {
                reference.refuse("fieldPath", "must be metadata.name or metadata.namespace");
                continue;
            }
        };
        bytes += own_name.len() + value.as_ref().map_or(MAX_ENV_BYTES, String::len);
        env.insert(own_name.to_owned(), value.unwrap_or_default());
    }
    if bytes > MAX_ENV_BYTES {
        container.refuse("env", format_args!("is too large: send at most {MAX_ENV_BYTES} bytes"));
    }
    env
}

/// No image's entrypoint is ever run, so `args` alone must name their program.
fn command_of(container: &Fields<'_>, env: &BTreeMap<String, String>) -> Vec<String> {
    let (command, args) = (container.texts("command"), container.texts("args"));
    if command.is_empty() && args.first().is_some_and(|first| first.starts_with('-')) {
        container.refuse("args", "sandfleet does not run an image's entrypoint: name the program in command");
    }
    expansion::command(&[command, args].concat(), env).unwrap_or_else(|| {
        container.refuse("command", "is too long, or has a $(NAME) that is not only letters, digits and '_'");
        Vec::new()
    })
}

fn volumes_of(pod: &Fields<'_>, container: &Fields<'_>) -> Vec<VolumeMount> {
    // Each with its sandfleet volume and whether that is read-only. An `emptyDir` has none.
    let mut sources = BTreeMap::new();
    for volume in pod.objects("volumes") {
        let (name, claim) = (volume.required_text("name"), volume.object("persistentVolumeClaim"));
        if claim.is_present() {
            let own =
                claim.required_text("claimName").parse().map_err(|error| claim.refuse("claimName", error));
            let is_read_only = claim.flag("readOnly") == Some(true);
            sources.extend(own.ok().map(|own| (name, Some((own, is_read_only)))));
        } else if volume.object("emptyDir").is_present() {
            sources.insert(name, None);
        }
    }
    let mut mounts = Vec::new();
    for mount in container.objects("volumeMounts") {
        let (path, is_read_only) = (mount.required_text("mountPath"), mount.flag("readOnly") == Some(true));
        match sources.get(mount.required_text("name")) {
            Some(Some((volume, is_all_read_only))) => {
                mounts.push(VolumeMount::new(Clone::clone(volume), path, is_read_only || *is_all_read_only));
            }
            Some(None) if path == "/tmp" && !is_read_only => {}
            Some(None) => mount.refuse(
                "mountPath",
                "an emptyDir can only be /tmp: leave it out, since a sandbox's own files are writable",
            ),
            None => {
                mount.refuse("name", "must name one of the Pod's volumes that is a persistentVolumeClaim")
            }
        }
    }
    mounts
}

/// The container's values beat the Pod's.
fn user_of(pod: &Fields<'_>, container: &Fields<'_>, has_volumes: bool) -> Option<String> {
    container.only("privileged", false, "no sandbox has rights on its host");
    container.only("readOnlyRootFilesystem", false, "a sandbox's own files are writable");
    container.only("allowPrivilegeEscalation", true, "setuid programs work inside a sandbox");
    for context in [pod, container] {
        context.object("seccompProfile").only("type", "RuntimeDefault", "each driver has its own filter");
    }
    let [user, group] = ["runAsUser", "runAsGroup"].map(|field| {
        let of_pod = pod.number(field, MAX_ID);
        container.number(field, MAX_ID).or(of_pod)
    });
    let (of_pod, own) = (pod.flag("runAsNonRoot"), container.flag("runAsNonRoot"));
    if own.or(of_pod) == Some(true) && user.is_none_or(|user| user == 0) {
        (if own.is_some() { container } else { pod })
            .refuse("runAsNonRoot", "needs a runAsUser other than 0");
    }
    if group.is_some() && user.is_none() {
        (if pod.value("runAsGroup").is_some() { pod } else { container })
            .refuse("runAsGroup", "needs a runAsUser");
    }
    if pod.number("fsGroup", MAX_ID).is_some_and(|shared| has_volumes || Some(shared) != group) {
        pod.refuse("fsGroup", "sandfleet adds no group, and changes no volume's owner: leave it out");
    }
    user.map(|user| group.map_or_else(|| user.to_string(), |group| format!("{user}:{group}")))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn claim_of(mut pod: Value, mut container: Value, mut spec: Value) -> Result<Value, String> {
        container["name"] = "main".into();
        container["image"] = "python".into();
        pod["containers"] = json!([container]);
        spec["podTemplate"] = json!({"spec": pod});
        let wanted = claim_for(Kind::Template, "box", "acme", &json!({"spec": spec}));
        wanted.map(|wanted| json!(wanted)).map_err(|status| status.message)
    }

    #[test]
    fn a_pod_becomes_a_claim() {
        let pod = json!({
            "runtimeClassName": "gvisor", "nodeSelector": {"kubernetes.io/os": "linux", "gpu": "no"},
            "securityContext": {"runAsUser": 7, "runAsGroup": 8, "runAsNonRoot": true}, "hostNetwork": false,
            "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "cache", "readOnly": true}}],
        });
        let container = json!({
            "command": ["sleep"], "args": ["9"], "workingDir": "/app", "ports": [{"containerPort": 8888}],
            "env": [{"name": "A", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}, {"name": "B", "value": "$(A)!"}],
            "resources": {"requests": {"cpu": 0.25, "memory": "64Mi"}, "limits": {"cpu": 2, "memory": "1Gi"}},
            "volumeMounts": [{"name": "data", "mountPath": "/data"}], "readinessProbe": {"httpGet": {"port": 8888}},
        });
        let policy =
            json!({"networkPolicy": {"egress": [{"to": [{"ipBlock": {"cidr": "203.0.113.0/24"}}]}]}});
        let wanted = claim_of(pod, container, policy).unwrap();
        assert_eq!(wanted["needs"]["driver"], "runsc");
        assert_eq!(
            wanted["claim"],
            json!({
                "cpu_millis": 250, "cpu_max_millis": 2000, "memory_mib": 1024, "selector": {"gpu": "no"}, "labels": {},
                "env": {"A": "box", "B": "box!"}, "command": ["sleep", "9"], "process": {"workdir": "/app", "user": "7:8"},
                "network": "outbound", "egress": {"allow": ["203.0.113.0/24"], "deny": ["0.0.0.0/0"]},
                "volumes": [{"name": "cache", "path": "/data", "read_only": true}],
            })
        );
    }

    #[test]
    fn what_cannot_be_honoured_is_refused_by_its_path() {
        let none = || json!({});
        for (pod, container, spec, path) in [
            (json!({"hostNetwork": true}), none(), none(), "spec.podTemplate.spec.hostNetwork"),
            (json!({"fromALaterRelease": 1}), none(), none(), "spec.fromALaterRelease"),
            (
                json!({"volumes": [{"name": "a", "hostPath": {"path": "/"}}]}),
                none(),
                none(),
                "volumes[0].hostPath",
            ),
            (json!({"restartPolicy": "Always"}), json!({"command": ["a"]}), none(), "spec.restartPolicy"),
            (
                none(),
                json!({"securityContext": {"privileged": true}}),
                none(),
                "containers[0].securityContext.privileged",
            ),
            (
                none(),
                json!({"resources": {"limits": {"nvidia.com/gpu": 1}}}),
                none(),
                "limits.nvidia.com/gpu",
            ),
            (none(), json!({"resources": {"limits": {"memory": "1GB"}}}), none(), "limits.memory"),
            (
                none(),
                json!({"env": [{"name": "A", "valueFrom": {"secretKeyRef": {"name": "a"}}}]}),
                none(),
                "secretKeyRef",
            ),
            (none(), json!({"livenessProbe": {"exec": {"command": ["a"]}}}), none(), "livenessProbe"),
            (
                none(),
                none(),
                json!({"networkPolicy": {"egress": [{"ports": [{"port": 53}]}]}}),
                "egress[0].ports",
            ),
        ] {
            let message = claim_of(pod, container, spec).unwrap_err();
            assert!(message.contains(&format!("{path}: ")), "{message}");
        }
    }

    #[test]
    fn variables_that_double_each_other_are_refused_before_they_fill_the_memory() {
        let doubled = |number: usize| json!({"name": format!("V{}", number + 1), "value": format!("x$(V{number})$(V{number})")});
        let env: Vec<_> = (0..200).map(doubled).collect();
        assert!(
            claim_of(json!({}), json!({"env": env}), json!({})).unwrap_err().contains("env: is too large")
        );
    }
}

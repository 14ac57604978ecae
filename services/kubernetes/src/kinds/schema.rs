//! The kinds' schemas, which `kubectl explain` shows. A Pod's keeps unknown fields, so that they are refused by name.

use serde_json::{Map, Value, json};

use crate::kind::Kind;

fn typed(kind: &str, description: &str) -> Value {
    json!({"type": kind, "description": description})
}

fn text(description: &str) -> Value {
    typed("string", description)
}

fn with(mut schema: Value, key: &str, value: impl Into<Value>) -> Value {
    schema[key] = value.into();
    schema
}

fn word(description: &str, words: &[&str]) -> Value {
    with(text(description), "enum", words)
}

fn time(description: &str) -> Value {
    with(text(description), "format", "date-time")
}

fn texts_by_key(description: &str) -> Value {
    with(typed("object", description), "additionalProperties", json!({"type": "string"}))
}

fn list(description: &str, items: Value) -> Value {
    with(typed("array", description), "items", items)
}

fn list_by(key: &str, description: &str, items: Value) -> Value {
    with(
        with(list(description, items), "x-kubernetes-list-type", "map"),
        "x-kubernetes-list-map-keys",
        vec![key],
    )
}

/// A name that ends in `!` is required.
fn object<const N: usize>(description: &str, fields: [(&str, Value); N]) -> Value {
    let required: Vec<_> =
        fields.iter().filter_map(|(name, _)| name.strip_suffix('!')).map(str::to_owned).collect();
    let fields: Map<_, _> =
        fields.into_iter().map(|(name, field)| (name.trim_end_matches('!').to_owned(), field)).collect();
    let schema = with(typed("object", description), "properties", fields);
    if required.is_empty() { schema } else { with(schema, "required", required) }
}

fn open(schema: Value) -> Value {
    with(schema, "x-kubernetes-preserve-unknown-fields", true)
}

fn any_object(description: &str) -> Value {
    open(typed("object", description))
}

fn pod_metadata(description: &str) -> Value {
    let labels = texts_by_key("The sandbox gets these as its own labels when it is claimed.");
    object(description, [("labels", labels), ("annotations", texts_by_key("Notes, which have no effect."))])
}

fn container() -> Value {
    let words = |description| list(description, json!({"type": "string"}));
    let variable = [
        ("name!", text("The variable's name.")),
        ("value", text("It is stored encrypted. $(NAME) stands for an earlier variable.")),
        ("valueFrom", any_object("Only a fieldRef to metadata.name or metadata.namespace.")),
    ];
    let amounts = [
        (
            "requests",
            any_object(
                "The cpu that it is promised, its memory if that has no limit, and the least ephemeral-storage.",
            ),
        ),
        (
            "limits",
            any_object(
                "The cpu that it may use while there is some to spare, its memory, and its ephemeral-storage.",
            ),
        ),
    ];
    let mount = any_object("A volume's name, a mountPath, and perhaps readOnly.");
    open(object(
        "What the sandbox runs. A field that cannot be honoured is refused by its path.",
        [
            ("name!", text("Any name.")),
            (
                "image",
                text(
                    "A sandfleet template, `base` for the worker's own /usr, or else an image in a registry.",
                ),
            ),
            (
                "imagePullPolicy",
                text("IfNotPresent or Always. Either asks the registry at most every 5 minutes."),
            ),
            ("command", words("The main program. The sandbox ends when it exits, and with none stays idle.")),
            ("args", words("These follow the command. The image's own entrypoint is never run.")),
            ("workingDir", text("Where commands start, and the router's paths too.")),
            ("env", list_by("name", "Variables for every command.", open(object("One variable.", variable)))),
            ("resources", open(object("The sandbox's size. The default is its template's.", amounts))),
            (
                "ports",
                list(
                    "Notes only, since the router reaches every TCP port.",
                    any_object("A containerPort and a name."),
                ),
            ),
            ("volumeMounts", list("Where the Pod's volumes appear.", mount)),
            ("securityContext", any_object("runAsUser and runAsGroup say whom commands run as.")),
        ],
    ))
}

fn pod_template() -> Value {
    let volume = any_object("A name, and a persistentVolumeClaim whose claimName is a sandfleet volume.");
    let spec = open(object(
        "The Pod that the sandbox stands for. A field that cannot be honoured is refused by its path.",
        [
            ("containers!", list_by("name", "Exactly one.", container())),
            (
                "runtimeClassName",
                text("The driver: gvisor for runsc, kata for qemu, or a driver's own name."),
            ),
            ("nodeSelector", texts_by_key("Labels that the worker must have.")),
            (
                "restartPolicy",
                text("A command is never run again, so a container that has one takes only Never."),
            ),
            ("volumes", list("What the container can mount.", volume)),
            ("securityContext", any_object("runAsUser and runAsGroup, for a container that names none.")),
        ],
    ));
    object(
        "What the sandbox is made of.",
        [("metadata", pod_metadata("The Pod's labels and annotations.")), ("spec!", spec)],
    )
}

fn volume_claim_templates() -> Value {
    list(
        "Refused: create a sandfleet volume, and name it as a persistentVolumeClaim.",
        any_object("A claim for storage."),
    )
}

fn service() -> Value {
    typed("boolean", "Only false: a sandbox is reached through the router.")
}

fn shutdown_time() -> Value {
    time(
        "When the sandbox ends. It beats the annotation sandbox.cocoonstack.io/ttl-seconds, and a new one renews the \
         lease. The annotation sandbox.cocoonstack.io/deadline shows what was granted.",
    )
}

fn conditions() -> Value {
    let fields = [
        ("type", text("Ready, Suspended or Finished.")),
        ("status", text("True or False.")),
        ("reason", text("Why, in one word.")),
        ("message", text("Why, for people.")),
        ("lastTransitionTime", time("When the sandbox entered its present state.")),
        ("observedGeneration", typed("integer", "The generation that has reached the sandbox.")),
    ];
    list_by("type", "How the sandbox is doing.", object("One condition.", fields))
}

fn reference(description: &str) -> Value {
    object(description, [("name!", text("Its name, in the same namespace."))])
}

fn sandbox() -> Value {
    let spec = [
        ("podTemplate!", pod_template()),
        ("shutdownTime", shutdown_time()),
        (
            "shutdownPolicy",
            word(
                "Whether the object stays once it has expired. The default is Retain.",
                &["Retain", "Delete"],
            ),
        ),
        (
            "operatingMode",
            word(
                "Suspended pauses the sandbox, and Running, the default, resumes it.",
                &["Running", "Suspended"],
            ),
        ),
        ("service", service()),
        ("volumeClaimTemplates", volume_claim_templates()),
    ];
    let status = [("conditions", conditions()), ("nodeName", text("The worker that it is on."))];
    object(
        "A Sandbox is an isolated place to run code, which lives until its lease ends.",
        [("spec!", object("What is asked for.", spec)), ("status", object("What it has come to.", status))],
    )
}

fn claim() -> Value {
    let policies = ["Retain", "Delete", "DeleteForeground"];
    let lifecycle = [
        ("shutdownTime", shutdown_time()),
        (
            "shutdownPolicy",
            word("Whether the claim stays once it has expired. The default is Retain.", &policies),
        ),
        (
            "ttlSecondsAfterFinished",
            typed("integer", "The claim expires this long after its sandbox has finished."),
        ),
    ];
    let variable = [
        ("name!", text("The variable's name.")),
        ("value!", text("It is stored encrypted.")),
        ("containerName", text("If it is given, the name of the template's container.")),
    ];
    let spec = [
        (
            "warmPoolRef!",
            reference("The SandboxWarmPool to take a sandbox from. If none is ready, one is started."),
        ),
        ("lifecycle", object("When the claim ends.", lifecycle)),
        (
            "env",
            list(
                "More variables, if the template allows them. They do not cost the warm start.",
                object("One variable.", variable),
            ),
        ),
        ("additionalPodMetadata", pod_metadata("Added to those of the template's Pod.")),
        ("volumeClaimTemplates", volume_claim_templates()),
    ];
    let sandbox = object("The claim's Sandbox.", [("name", text("It is the claim's own name."))]);
    let status = [("conditions", conditions()), ("sandbox", sandbox)];
    object(
        "A SandboxClaim asks for a Sandbox from a warm pool.",
        [("spec!", object("What is asked for.", spec)), ("status", object("What it has come to.", status))],
    )
}

fn template() -> Value {
    let policies = ["Disallowed", "Allowed", "Overrides"];
    let policy = [
        ("ingress", list("Only rules for the router, which alone can connect.", any_object("One rule."))),
        (
            "egress",
            list(
                "What sandboxes may reach, by ipBlock. With no rule they have no network.",
                any_object("One rule."),
            ),
        ),
    ];
    let spec = [
        ("podTemplate!", pod_template()),
        (
            "networkPolicy",
            object("With none, sandboxes reach public addresses. It cannot be changed later.", policy),
        ),
        (
            "networkPolicyManagement",
            word("With Unmanaged, networkPolicy has no effect.", &["Managed", "Unmanaged"]),
        ),
        (
            "envVarsInjectionPolicy",
            word("Whether claims may add variables, or also replace them. By default, neither.", &policies),
        ),
        ("volumeClaimTemplatesPolicy", word("It has no effect, since no claim can have any.", &policies)),
        ("service", service()),
        ("volumeClaimTemplates", volume_claim_templates()),
    ];
    object(
        "A SandboxTemplate describes the sandboxes of warm pools.",
        [("spec!", object("What they are like.", spec))],
    )
}

fn warm_pool() -> Value {
    let strategy = word(
        "With either, warm sandboxes are replaced as soon as their template changes.",
        &["Recreate", "OnReplenish"],
    );
    let spec = [
        ("replicas", typed("integer", "How many to keep, up to 1,000. The default is 1.")),
        ("sandboxTemplateRef!", reference("The SandboxTemplate of its sandboxes.")),
        ("updateStrategy", object("How outdated sandboxes are replaced.", [("type", strategy)])),
    ];
    let status = [
        ("replicas", typed("integer", "How many the workers have room for, and have been told to keep.")),
        ("readyReplicas", typed("integer", "How many a claim could take now.")),
        ("observedGeneration", typed("integer", "The generation that these counts are of.")),
    ];
    object(
        "A SandboxWarmPool keeps sandboxes started, for claims to take. The annotation sandfleet/message says why it cannot.",
        [("spec!", object("What is asked for.", spec)), ("status", object("What it has come to.", status))],
    )
}

pub fn of(kind: Kind) -> Value {
    match kind {
        Kind::Sandbox => sandbox(),
        Kind::Claim => claim(),
        Kind::Template => template(),
        Kind::WarmPool => warm_pool(),
    }
}

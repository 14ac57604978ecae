//! What a Pod's status says of its machine.

use serde_json::Value;

/// Why a container waits while all is well.
const USUAL_WAITS: [&str; 2] = ["ContainerCreating", "PodInitializing"];

pub(super) enum Progress {
    Starting,
    /// It cannot start for now. A new node, or a registry that is back, would mend that.
    Blocked(String),
    Running,
    Stopped(String),
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// A container's message is the end of its log, whose last line says most.
fn cause(state: &Value) -> String {
    let message = state["message"].as_str().and_then(|message| message.trim().lines().last());
    [state["reason"].as_str(), message].into_iter().flatten().collect::<Vec<_>>().join(": ")
}

pub(super) fn progress(status: &Value, agent: &str) -> Progress {
    let containers = || items(&status["initContainerStatuses"]).chain(items(&status["containerStatuses"]));
    let end_of_agent = containers()
        .filter(|container| container["name"] == agent)
        .find_map(|container| container["state"].get("terminated"));
    match (status["phase"].as_str(), end_of_agent) {
        // As after an eviction, or a kubelet's refusal.
        (Some("Failed"), _) if status["reason"].is_string() => {
            Progress::Stopped(format!("its Pod has failed: {}", cause(status)))
        }
        // Another container may keep the Pod running.
        (_, Some(end)) => {
            Progress::Stopped(format!("its agent has exited with {}: {}", end["exitCode"], cause(end)))
        }
        (Some("Failed" | "Succeeded"), None) => {
            Progress::Stopped("its Pod has ended before its agent ran".to_owned())
        }
        (Some("Pending") | None, None) => {
            let unscheduled = items(&status["conditions"]).filter(|condition| {
                condition["type"] == "PodScheduled" && condition["reason"] == "Unschedulable"
            });
            let waits = containers()
                .map(|container| &container["state"]["waiting"])
                .filter(|wait| wait["reason"].as_str().is_some_and(|reason| !USUAL_WAITS.contains(&reason)));
            unscheduled
                .chain(waits)
                .next()
                .map_or(Progress::Starting, |state| Progress::Blocked(cause(state)))
        }
        // Also while it drains for an eviction, and while its node is silent: heartbeats tell the planner more.
        (Some(_), None) => Progress::Running,
    }
}

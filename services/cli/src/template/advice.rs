//! What is allowed of a template, and yet is seldom meant.

use sandfleet_events::{Page, Template, Worker};

use crate::client::{Call, Client};
use crate::output;

/// Says nothing of what the caller may not read.
pub async fn advise(client: &Client, template: &Template) {
    let templates =
        client.all::<Template>(&Call::get("templates")).await.map(|page| page.items).unwrap_or_default();
    let workers = client.call::<Page<Worker>>(&Call::get("workers")).await.ok();
    let workers =
        workers.filter(|page| page.next_page_token.is_none()).map(|page| page.items).unwrap_or_default();
    hiding(template, &templates).into_iter().chain(idling(template, &workers)).for_each(output::note);
}

fn hiding(template: &Template, all: &[Template]) -> Option<String> {
    let is_counterpart = |other: &&Template| {
        other.name == template.name && other.tenant.is_some() != template.tenant.is_some()
    };
    let other = all.iter().find(is_counterpart)?;
    let name = &template.name;
    let tenant = template.tenant.as_ref().or(other.tenant.as_ref())?;
    Some(format!(
        "claims of tenant {tenant} get its own template {name}, and not the shared one. \
         To undo that: sandfleet template delete {name} --tenant {tenant}"
    ))
}

fn idling(template: &Template, workers: &[Worker]) -> Option<String> {
    let settings = &template.settings;
    let can_run = |worker: &Worker| template.pin().needs().all(|need| need.is_among(&worker.status.labels));
    if workers.is_empty() {
        None
    } else if !workers.iter().any(can_run) {
        let driver = settings.driver.map_or("runc or runsc".to_owned(), |driver| driver.to_string());
        Some(format!(
            "no worker can run it, so its claims will wait: start an agent as root, with {driver} installed"
        ))
    } else if settings.warm > 0
        && !workers.iter().any(|worker| worker.pool == settings.warm_pool && can_run(worker))
    {
        Some(format!("no worker of pool {} can keep it warm now: check --pool", settings.warm_pool))
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use sandfleet_events::{IMAGES_LABEL, Image, TemplateKey};
    use serde_json::json;

    use super::*;

    fn template(tenant: Option<&str>) -> Template {
        let key =
            TemplateKey { name: "base".parse().unwrap(), tenant: tenant.map(|name| name.parse().unwrap()) };
        Template::new(key, Default::default(), &Image::default(), String::new(), Default::default())
    }

    fn worker(pool: &str, labels: serde_json::Value) -> Worker {
        let none = json!({"cpu_millis": 0, "memory_mib": 0, "slots": 0});
        let status = json!({"state": "active", "ready": true, "lost": false, "observed_epoch": 1, "sandboxes": 0,
                            "warm": 0, "capacity": none, "allocated": none, "labels": labels});
        let uid = "0000000000000001";
        let worker = json!({"id": "w", "uid": uid, "version": 1, "pool": pool, "epoch": 1, "labels": {}, "status": status});
        serde_json::from_value(worker).unwrap()
    }

    #[test]
    fn a_hidden_template_is_told_of_from_either_side() {
        let all = [template(None), template(Some("red"))];
        assert!(all.iter().all(|one| hiding(one, &all).unwrap().ends_with("delete base --tenant red")));
        assert_eq!(hiding(&all[1], &[all[1].clone(), template(Some("blue"))]), None);
    }

    #[test]
    fn so_is_one_that_no_worker_runs_or_keeps_warm() {
        let (mut warm, able) = (template(None), json!({IMAGES_LABEL: "true"}));
        warm.settings.warm = 1;
        assert!(idling(&warm, &[worker("default", json!({}))]).unwrap().contains("as root"));
        assert!(idling(&warm, &[worker("other", able.clone())]).unwrap().contains("--pool"));
        assert_eq!((idling(&warm, &[worker("default", able)]), idling(&warm, &[])), (None, None));
    }
}

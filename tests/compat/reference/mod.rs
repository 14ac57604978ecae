//! The pages of `docs/reference` against the code that they describe. `make schemas` writes them anew.

mod commands;
mod events;
mod markdown;
mod routes;
mod schema;
mod settings;

use std::fs;

use crate::harness::{Cluster, repository};

const NOTICE: &str =
    "<!-- Generated from the code by `make schemas`. Edit the doc comments, not this page. -->";

#[track_caller]
fn assert_is_current(name: &str, text: &str) {
    let path = repository().join("docs/reference").join(name);
    let present = format!("{NOTICE}\n\n{}\n", text.trim_end());
    if std::env::var_os("UPDATE_SCHEMAS").is_some() {
        fs::write(&path, &present).unwrap();
    }
    let page = fs::read_to_string(&path).unwrap_or_default();
    let difference = diffy::create_patch(&page, &present);
    assert!(page == present, "docs/reference/{name} is stale: run `make schemas`\n{difference}");
}

#[tokio::test]
async fn the_page_of_commands_is_current() {
    assert_is_current("commands.md", &commands::page().await);
}

#[test]
fn the_page_of_settings_is_current() {
    assert_is_current("settings.md", &settings::page());
}

#[test]
fn the_page_of_events_is_current() {
    assert_is_current("events.md", &events::page());
}

#[tokio::test]
async fn the_pages_of_routes_and_types_are_current() {
    let cluster = Cluster::start("").await;
    let openapi = cluster.http.get("/openapi.json").await.1;
    assert_is_current("routes.md", &routes::routes_page(&openapi));
    assert_is_current("types.md", &routes::types_page(&openapi));
}

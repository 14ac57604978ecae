//! Processes, terminals and files in a real sandbox, through the guest's protocol.

pub mod client;
mod files;
mod processes;
mod uploads;
mod users;

use serde_json::json;

use self::client::Guest;
use crate::harness::{Cluster, Process, outcome};

/// Sandbox `a`. Its memory is so small that a guest which held what passes through it would be killed.
async fn sandbox() -> (Cluster, Process, Guest) {
    let cluster = Cluster::start("").await;
    let agent = cluster.real_worker().await;
    cluster.http.claim(json!({"id": "a", "memory_mib": 64, "env": {"FROM_CLAIM": "1"}})).await;
    let guest = Guest::of(&cluster, "a").await;
    (cluster, agent, guest)
}

#[tokio::test]
async fn the_guest_runs_commands_and_terminals_as_envd_does() {
    let (cluster, _agent, guest) = sandbox().await;
    processes::a_command_has_its_user_folder_and_environment(&guest).await;
    processes::a_command_outlives_its_client_and_is_found_again(&guest).await;
    processes::a_terminal_takes_keys_and_changes_size(&guest).await;
    processes::a_stalled_listener_holds_up_no_other(&guest).await;
    tokio::join!(
        processes::a_deadline_kills_without_a_client(&guest),
        processes::an_idle_stream_is_kept_alive(&guest),
    );
    processes::a_port_is_joined_if_it_is_open(&guest).await;
    processes::a_pause_costs_no_time_and_wakes_nothing_that_was_stopped(&guest, &cluster.http).await;
    cluster.http.delete("sandboxes/a").await;
    cluster.until_worker_is_clean().await;
}

#[tokio::test]
async fn the_guest_serves_files_as_envd_does() {
    let (cluster, _agent, guest) = sandbox().await;
    files::entries_are_made_listed_moved_and_removed(&guest).await;
    files::contents_go_in_and_out_in_every_form(&guest).await;
    files::large_files_stream_and_a_full_disk_is_an_error(&guest).await;
    files::only_regular_files_that_are_not_the_guests_are_opened(&guest).await;
    files::changes_are_reported(&guest).await;
    uploads::one_that_fails_leaves_the_old_file(&guest).await;
    uploads::one_that_stalls_and_fails_spares_its_repeat(&guest).await;
    uploads::one_that_succeeds_keeps_the_mode_and_the_links(&guest).await;
    files::a_tree_survives_an_archive_and_a_bad_one_is_refused(&guest).await;
    cluster.http.delete("sandboxes/a").await;
    cluster.until_worker_is_clean().await;
}

#[tokio::test]
async fn in_an_image_the_guest_acts_for_each_of_its_users() {
    let cluster = Cluster::start("").await;
    let (_agent, root) = (cluster.worker_with("runc,runsc").await, cluster.home.path().join("root"));
    users::make_root(&root);
    for driver in ["runc", "runsc"] {
        let add = format!("template add {driver} --driver {driver} --image {}", root.display());
        let (code, _, complaint) = outcome(&mut cluster.cli(&add)).await;
        assert_eq!(code, 0, "{complaint}");
        cluster.http.claim(json!({"id": driver, "template": driver})).await;
        let guest = Guest::of(&cluster, driver).await;
        users::each_call_acts_for_its_user(&guest).await;
        uploads::one_that_succeeds_keeps_the_mode_and_the_links(&guest).await;
        processes::a_terminal_takes_keys_and_changes_size(&guest).await;
        cluster.http.delete(&format!("sandboxes/{driver}")).await;
        cluster.until_worker_is_clean().await;
    }
}

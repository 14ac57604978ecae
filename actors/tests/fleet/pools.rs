use futures::future::join;
use sandfleet_events::{ErrorCode, PoolId};
use sandfleet_model::Settings;
use serde_json::{Value, json};

use crate::cloud::Cloud;
use crate::world::{World, seconds};

async fn configure(world: &World, changes: Value, cas: Option<u64>) -> Option<ErrorCode> {
    let answer =
        world.leader.fleet.configure(PoolId::default(), serde_json::from_value(changes).unwrap(), cas);
    answer.await.err().map(|error| error.code)
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn the_file_seeds_only_an_empty_log_and_a_change_keeps_what_it_omits() {
    let cloud = Cloud::with(json!({"spare_machines": 2})).await;
    cloud.configure(json!({"max_ttl": "90s"})).await.unwrap();
    let mut file = Settings::default();
    file.pools.insert(PoolId::default(), Default::default());
    let world = World::after(cloud.every_prefix().pop().unwrap(), file).await;
    let pool = world.leader.view.pool(&PoolId::default()).unwrap();
    assert_eq!((pool.settings.spare_machines, pool.create_index, pool.modify_index), (2, 3, 7));
    world.join_all(&["w1"]).await;
    assert!(world.claim("a", json!({})).await.status.deadline <= Some(world.now() + seconds(90)));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn of_two_changes_from_one_reading_only_the_first_acts_and_a_bad_one_changes_nothing() {
    let world = World::new().await;
    let change = |count: u32| configure(&world, json!({"min_machines": count}), Some(0));
    assert_eq!(join(change(2), change(3)).await, (None, Some(ErrorCode::Conflict)));
    assert_eq!(change(4).await, Some(ErrorCode::Conflict));
    for changes in [json!({"max_machines": 1}), json!({"max_ttl": "25h"}), json!({"colour": 1})] {
        assert_eq!(configure(&world, changes, None).await, Some(ErrorCode::Invalid));
    }
    assert_eq!(configure(&world, json!({"min_machines": 2}), Some(6)).await, None);
    assert_eq!(world.count("PoolConfigured"), 1);
}

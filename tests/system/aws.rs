//! Provider `aws`. What needs EC2 is in tests/aws, so that it also runs on a release binary.

use std::fs;

use crate::harness::{
    Home, Process, SANDFLEET, assert_says, in_clean_environment, refusal_of, repository, sandfleet,
};

#[tokio::test]
async fn a_pool_on_moto_grows_meets_a_sold_out_type_takes_a_spot_notice_and_shrinks() {
    let home = Home::new();
    let python = repository().join(".tools/moto/bin/python");
    assert!(python.exists(), "moto is missing: run `make test`");
    let mut check = in_clean_environment(python.to_str().unwrap(), home.path());
    check.arg(repository().join("tests/aws/pools.py")).arg(SANDFLEET);
    check.args(std::env::var_os("SANDFLEET_TEST_THREE_NODES").map(|_| "--three-nodes"));
    // It bounds each of its own waits, and stops what it has started.
    let output = check.output().await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

/// Its EC2 is a port of loopback on which nothing listens.
fn executor(home: &Home, config: &str) -> tokio::process::Command {
    fs::write(home.path().join("aws.toml"), config).unwrap();
    let mut command = sandfleet(home.path());
    command
        .current_dir(home.path())
        .args("executor --provider aws --config aws.toml --http --region eu".split(' '));
    command.envs([
        ("AWS_ACCESS_KEY_ID", "key"),
        ("AWS_SECRET_ACCESS_KEY", "secret"),
        ("AWS_REGION", "eu-west-1"),
        ("AWS_ENDPOINT_URL", "http://127.0.0.1:1"),
        ("SANDFLEET_URL", "http://127.0.0.1:1"),
        ("SANDFLEET_TOKEN", "token"),
    ]);
    command
}

#[tokio::test]
async fn settings_that_cannot_work_are_refused_at_the_start_and_the_example_is_not() {
    let home = Home::new();
    let config = |top: &str, group: &str| {
        format!("fleet = 'f'\nlaunch_template = 't'\n{top}\n[groups.g]\ninstance_type = 'm7i.large'\n{group}")
    };
    for (config, words) in [
        (config("", "spot = true"), "set spot_notice_url"),
        (config("", "max_price = 0.5"), "add spot = true"),
        (config("", "launch_template = 't:newest'"), "group g: launch_template is \"t:newest\""),
        (config("subnets = ['eu-west-1a']", ""), "give each one's id"),
        (config("subnet = []", ""), "subnets"),
        (config("tags = {'sandfleet:pool' = 'other'}", ""), "\"sandfleet:pool\" cannot be used"),
        (config("", "").replace("'f'", "'prod*'"), "fleet is \"prod*\""),
    ] {
        assert_says(&refusal_of(&mut executor(&home, &config)).await, words);
    }
    let sound = || executor(&home, &config("", ""));
    assert_says(&refusal_of(sound().env_remove("AWS_REGION")).await, "set aws_region");
    assert_says(&refusal_of(sound().env_remove("AWS_SECRET_ACCESS_KEY")).await, "set both, or neither");
    assert_says(
        &refusal_of(sound().env("AWS_ENDPOINT_URL_EC2", "ftp://127.0.0.1")).await,
        "AWS_ENDPOINT_URL_EC2",
    );

    let example = fs::read_to_string(repository().join("examples/aws-executor.toml")).unwrap();
    let saved_on_windows = format!("\u{feff}{}", example.replace('\n', "\r\n"));
    let started = Process::start(executor(&home, &saved_on_windows), home.path().join("executor.log"));
    started.until_it_says("the executor has started").await;
}

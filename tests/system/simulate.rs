//! `sandfleet simulate`

use std::fs;

use serde_json::{Value, json};

use crate::harness::{Home, assert_has, assert_says, outcome, repository, sandfleet};

/// Each row is a time on one day, a lifetime, a ttl and CPUs.
async fn simulate(home: &Home, rows: &[(&str, u32, u32, u32)], options: &str) -> (i32, String, String) {
    let line = |(time, lifetime, ttl, cpus): &(&str, u32, u32, u32)| {
        format!("2026-01-05T{time}Z,{lifetime},{ttl},{cpus}000,1\n")
    };
    let rows: String = rows.iter().map(line).collect();
    fs::write(
        home.path().join("trace.csv"),
        format!("arrival,lifetime_seconds,ttl_seconds,cpu_millis,memory_mib\n{rows}"),
    )
    .unwrap();
    let mut command = sandfleet(home.path());
    outcome(command.current_dir(home.path()).args(["simulate", "trace.csv"]).args(options.split_whitespace()))
        .await
}

fn lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[tokio::test]
async fn hours_and_waits_are_those_worked_out_by_hand_and_a_long_sandbox_is_renewed() {
    let home = Home::new();
    // The second claim waits for a boot, and its machine is paid for from its arrival on. The last fits nowhere.
    let rows = [
        ("00:00:00", 9000, 600, 32),
        ("01:00:00", 9000, 9000, 16),
        ("02:00:00", 1, 1, 1),
        ("02:00:00", 1, 1, 33),
    ];
    let (_, output, _) = simulate(&home, &rows, "--json --log events.jsonl").await;
    let expected = json!({"machine_hours": 3.0, "lower_bound_hours": 3.0, "waited_share": 0.5, "unserved": 1, "wait_p99_seconds": 900.0});
    assert_has(&lines(&output)[0], expected);
    let log = fs::read_to_string(home.path().join("events.jsonl")).unwrap();
    assert!(lines(&log).iter().any(|event| event["type"] == "SandboxRenewed") && !log.contains("expired"));
    assert_eq!(lines(&simulate(&home, &rows[..3], "--json").await.1)[0]["wait_p99_seconds"], 90.25);
    assert_eq!(simulate(&home, &rows, "--json --log events.jsonl").await.1, output);
    assert_eq!(fs::read_to_string(home.path().join("events.jsonl")).unwrap(), log);
}

#[tokio::test]
async fn configs_are_compared_and_drawn_and_no_input_is_overwritten() {
    let (home, rows) = (Home::new(), [("00:00:00", 60, 60, 1), ("01:00:00", 60, 60, 1)]);
    let config =
        "[pools.x]\nmin_machines = 3\ngroups.g = {cpu_millis = 1000, memory_mib = 1, price_per_hour = 2}";
    fs::write(home.path().join("<b>.toml"), config).unwrap();
    let outcomes =
        lines(&simulate(&home, &rows, "--json --config defaults --config <b>.toml --plot out.svg").await.1);
    assert_has(&outcomes[0], json!({"config": "defaults", "machine_hours": 1.0, "cost": null}));
    assert_has(&outcomes[1], json!({"machine_hours": 3.0, "cost": 6.0}));
    assert_says(
        &fs::read_to_string(home.path().join("out.svg")).unwrap(),
        "&lt;b&gt;.toml: 3.0 machine hours",
    );
    assert_says(&simulate(&home, &rows, "--plot trace.csv").await.2, "is an input too");
    assert_says(
        &simulate(&home, &[rows[0], ("25:00:00", 1, 1, 1)], "").await.2,
        "trace.csv: line 3: arrival",
    );
}

#[tokio::test]
async fn a_move_saves_a_machine_and_is_charged_its_time_by_memory() {
    let home = Home::new();
    fs::write(home.path().join("plain.toml"), "pools.default.headroom_window = '0s'").unwrap();
    // Two halves of a machine are left on two machines after an hour. The last claim only ends the day.
    let trace = |memory_mib: u32| {
        let rows = [("00:00", 3600), ("00:00", 36_000), ("00:01", 36_000), ("05:00", 1)];
        let rows =
            rows.map(|(at, lifetime)| format!("2026-01-05T{at}:00Z,{lifetime},300,16000,{memory_mib}\n"));
        format!("arrival,lifetime_seconds,ttl_seconds,cpu_millis,memory_mib\n{}", rows.concat())
    };
    let mut seconds = Vec::new();
    for memory_mib in [1024, 21 * 1024] {
        fs::write(home.path().join("trace.csv"), trace(memory_mib)).unwrap();
        let arguments =
            ["simulate", "trace.csv", "--json", "--config", "plain.toml", "--log", "events.jsonl"];
        let (_, output, _) = outcome(sandfleet(home.path()).current_dir(home.path()).args(arguments)).await;
        let result = lines(&output).remove(0);
        assert_has(&result, json!({"moves": 1, "max_moves_per_sandbox_hour": 1}));
        assert!(!fs::read_to_string(home.path().join("events.jsonl")).unwrap().contains("expired"));
        seconds.push(result["machine_hours"].as_f64().unwrap() * 3600.0);
    }
    assert!(seconds[0] < 6.1 * 3600.0 && (225.0..255.0).contains(&(seconds[1] - seconds[0])), "{seconds:?}");
}

#[tokio::test]
async fn the_defaults_keep_the_coding_day_within_345_hours_with_little_waiting_and_few_moves() {
    let home = Home::new();
    let trace = repository().join("tests/traces/coding-day.csv");
    let output = sandfleet(home.path()).args(["simulate", "--json"]).arg(trace).output().await.unwrap();
    let outcome: Value = serde_json::from_slice(&output.stdout).unwrap();
    let figure = |name: &str| outcome[name].as_f64().unwrap();
    assert!(figure("machine_hours") <= 345.0 && figure("waited_share") < 0.001, "{outcome}");
    assert!(
        figure("moves") < 0.5 * figure("claims") && figure("max_moves_per_sandbox_hour") <= 2.0,
        "{outcome}"
    );
    assert_eq!(format!("{:.1}", figure("lower_bound_hours")), "249.9");
}

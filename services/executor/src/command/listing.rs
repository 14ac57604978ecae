//! Reads what the `list` program prints. One bad line refuses it all, since a part would pass for the whole.

use std::collections::BTreeMap;

use anyhow::{Context, bail};
use sandfleet_events::executor::{Inventory, Machine, MachineState};
use sandfleet_events::{excerpt, text};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum ListedState {
    Booting,
    Running,
    Failed,
    /// The machine has been deleted, and the provider still shows it.
    Gone,
}

#[derive(Deserialize)]
struct Row {
    id: String,
    group: String,
    state: String,
    reason: Option<String>,
}

#[derive(Deserialize)]
struct Rows {
    machines: Vec<Row>,
}

/// Lines of `ID GROUP STATE`, or JSON: a list of `{id, group, state}`, bare or under `machines`.
pub(super) fn read(output: &[u8], states: &BTreeMap<String, ListedState>) -> anyhow::Result<Vec<Machine>> {
    let text = &*text::decode(output).ok().context("the output is not UTF-8")?;
    let not_json = "the output is not a JSON list of {id, group, state}, bare or under `machines`";
    let rows = match text.trim_start().chars().next() {
        Some('[') => serde_json::from_str(text).context(not_json)?,
        Some('{') => serde_json::from_str::<Rows>(text).context(not_json)?.machines,
        _ => text
            .lines()
            .zip(1..)
            .filter(|(line, _)| !line.trim().is_empty())
            .map(row)
            .collect::<Result<_, _>>()?,
    };
    let inventory = Inventory::new(
        rows.iter().filter_map(|row| machine(row, states).transpose()).collect::<Result<_, _>>()?,
    );
    inventory.check()?;
    Ok(inventory.machines)
}

fn row((line, number): (&str, usize)) -> anyhow::Result<Row> {
    let words: Vec<_> =
        line.split(|c: char| c.is_whitespace() || c == ',').filter(|word| !word.is_empty()).collect();
    let [id, group, state] = words[..] else {
        bail!("line {number} is {}: print ID GROUP STATE for each machine, and nothing else", excerpt(line));
    };
    Ok(Row { id: id.to_owned(), group: group.to_owned(), state: state.to_owned(), reason: None })
}

fn machine(row: &Row, states: &BTreeMap<String, ListedState>) -> anyhow::Result<Option<Machine>> {
    let own_word = || serde_json::from_value(row.state.to_lowercase().into()).ok();
    let state = match states.get(&row.state).copied().or_else(own_word) {
        Some(ListedState::Booting) => MachineState::Booting,
        Some(ListedState::Running) => MachineState::Running,
        Some(ListedState::Failed) => {
            let reason = row.reason.as_deref().unwrap_or_default();
            return Ok(Some(Machine::failed(row.id.parse()?, row.group.parse()?, reason)));
        }
        Some(ListedState::Gone) => return Ok(None),
        None => bail!(
            "machine {} has state {}: under [states], say whether that is booting, running, failed or gone. If it is a header, leave it out",
            excerpt(&row.id),
            excerpt(&row.state)
        ),
    };
    Ok(Some(Machine::new(row.id.parse()?, row.group.parse()?, state)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listed(output: &str) -> Result<Vec<Machine>, String> {
        let states = BTreeMap::from([("TERMINATED".to_owned(), ListedState::Gone)]);
        read(output.as_bytes(), &states).map_err(|error| error.to_string())
    }

    #[test]
    fn every_form_gives_the_same_machines() {
        let expected = [Machine::new("a".parse().unwrap(), "g".parse().unwrap(), MachineState::Running)];
        let json = r#"[{"id": "a", "group": "g", "state": "running", "zone": "z"}]"#;
        for output in [
            "a g running",
            "\u{feff}a,g,RUNNING\r\n\r\nb\tg\tTERMINATED\n",
            json,
            &format!(r#"{{"machines": {json}}}"#),
        ] {
            assert_eq!(listed(output).unwrap(), expected, "{output}");
        }
    }

    #[test]
    fn a_failed_machine_may_say_why() {
        let machines = listed(r#"[{"id": "a", "group": "g", "state": "failed", "reason": "no stock"}]"#);
        assert_eq!(machines.unwrap()[0].reason.as_deref(), Some("no stock"));
    }

    #[test]
    fn one_bad_line_refuses_the_whole_list() {
        assert!(listed("a g running\nPlease log in first").unwrap_err().starts_with("line 2 is"));
        assert!(listed("a g running\nb g sleepy").unwrap_err().contains("under [states]"));
        assert!(listed("a g running\na g failed").unwrap_err().contains("has a twice"));
        assert!(listed("../a g running").unwrap_err().contains("not a valid worker id"));
    }
}

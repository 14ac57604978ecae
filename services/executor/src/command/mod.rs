//! Provider `command`: the operator's programs create, delete and list the machines.

mod listing;
mod process;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, ensure};
use sandfleet_events::executor::Machine;
use sandfleet_events::{Creation, PoolId, duration_within};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{JoinToken, Provider};
use listing::ListedState;

const PLACEHOLDERS: [&str; 7] = ["pool", "id", "group", "cpu_millis", "memory_mib", "slots", "labels"];
/// How many of the placeholders `list` and `delete` have.
const FOR_LIST: usize = 1;
const FOR_DELETE: usize = 3;

/// Each program is a list of arguments, in which a placeholder such as `{id}` stands for its value.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Programs {
    /// The program that starts a machine, and its arguments. It must have `{id}`, and may have `{group}`,
    /// `{pool}`, `{cpu_millis}`, `{memory_mib}`, `{slots}`, and `{labels}` as `a=1,b=2`.
    create: Vec<String>,
    /// The program that deletes a machine. It must have `{id}`, and may have `{group}` and `{pool}`.
    delete: Vec<String>,
    /// The program that prints the pool's machines. It may have `{pool}`.
    list: Vec<String>,
    /// A program that takes longer is killed, with its children.
    #[serde(default = "default_timeout", with = "sandfleet_events::duration")]
    timeout: Duration,
    /// What the provider's own words for states mean: `booting`, `running`, `failed` or `gone`.
    #[serde(default)]
    #[schema(value_type = BTreeMap<String, String>)]
    states: BTreeMap<String, ListedState>,
    /// If `create` fails and has printed one of these, its group is sold out. The planner is told at once, and the
    /// plan shows that line.
    #[serde(default)]
    sold_out: Vec<String>,
}

fn default_timeout() -> Duration {
    Duration::from_mins(2)
}

impl Programs {
    pub fn names(&self) -> impl Iterator<Item = &String> {
        [&self.create, &self.delete, &self.list].into_iter().filter_map(|arguments| arguments.first())
    }

    pub fn check(&self) -> anyhow::Result<()> {
        let programs = [
            ("create", &self.create, PLACEHOLDERS.len()),
            ("delete", &self.delete, FOR_DELETE),
            ("list", &self.list, FOR_LIST),
        ];
        for (key, arguments, known) in programs {
            ensure!(!arguments.is_empty(), "{key} is empty: give a program, and then its arguments");
            fill(arguments, &vec![String::new(); known]).context(key)?;
            let names_it = key == "list" || arguments.iter().any(|argument| argument.contains("{id}"));
            ensure!(names_it, "{key} does not name the machine: put {{id}} among its arguments");
        }
        ensure!(
            self.sold_out.iter().all(|phrase| !phrase.trim().is_empty() && !phrase.contains('\n')),
            "sold_out has an entry that is empty or spans lines: give words of one line that `create` prints"
        );
        Ok(duration_within("timeout", self.timeout, Duration::from_millis(10), Duration::from_hours(1))?)
    }
}

/// `values` are those of the first placeholders. A value is never searched for more, and `${x}` is left alone.
fn fill(arguments: &[String], values: &[String]) -> anyhow::Result<Vec<String>> {
    let known = &PLACEHOLDERS[..values.len()];
    let is_word =
        |name: &str| !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_');
    let fill_one = |argument: &String| {
        let mut filled = String::new();
        let mut rest = argument.as_str();
        while let Some((before, after)) = rest.split_once('{') {
            filled.push_str(before);
            let Some((name, after)) =
                after.split_once('}').filter(|(name, _)| is_word(name) && !before.ends_with('$'))
            else {
                filled.push('{');
                rest = after;
                continue;
            };
            let position = known.iter().position(|known| *known == name);
            let unknown =
                || format!("{{{name}}} is not one of its placeholders: use {{{}}}", known.join("}, {"));
            filled.push_str(&values[position.with_context(unknown)?]);
            rest = after;
        }
        Ok(filled + rest)
    };
    arguments.iter().map(fill_one).collect()
}

pub struct CommandProvider {
    pub pool: PoolId,
    pub programs: Programs,
    pub join_token: JoinToken,
}

impl CommandProvider {
    async fn run(
        &self,
        arguments: &[String],
        join_token: &JoinToken,
        sold_out: &[String],
        values: &[&(dyn ToString + Sync)],
    ) -> anyhow::Result<Vec<u8>> {
        let values: Vec<_> =
            [self.pool.to_string()].into_iter().chain(values.iter().map(|value| value.to_string())).collect();
        process::run(&fill(arguments, &values)?, join_token, self.programs.timeout, sold_out).await
    }
}

impl Provider for CommandProvider {
    async fn create(&self, Creation { id, group, capacity, labels, .. }: &Creation) -> anyhow::Result<()> {
        let create = &self.programs.create;
        self.run(
            create,
            &self.join_token,
            &self.programs.sold_out,
            &[id, group, &capacity.cpu_millis, &capacity.memory_mib, &capacity.slots, labels],
        )
        .await
        .map(drop)
    }

    async fn delete(&self, machine: &Machine) -> anyhow::Result<()> {
        self.run(&self.programs.delete, &JoinToken::None, &[], &[&machine.id, &machine.group]).await.map(drop)
    }

    async fn list(&self) -> anyhow::Result<Vec<Machine>> {
        let listing = async {
            listing::read(
                &self.run(&self.programs.list, &JoinToken::None, &[], &[]).await?,
                &self.programs.states,
            )
        };
        listing.await.context("cannot list the machines")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filled(argument: &str) -> Result<String, String> {
        let values = ["p", "{pool}; rm x", "g"].map(str::to_owned);
        fill(&[argument.to_owned()], &values).map(|filled| filled.concat()).map_err(|error| error.to_string())
    }

    #[test]
    fn only_placeholders_change_and_a_value_stays_text() {
        assert_eq!(
            filled(r#"{"a": "{id}"} ${pool} {pool}{"#).unwrap(),
            r#"{"a": "{pool}; rm x"} ${pool} p{"#
        );
        assert_eq!(
            filled("{slots}").unwrap_err(),
            "{slots} is not one of its placeholders: use {pool}, {id}, {group}"
        );
    }
}

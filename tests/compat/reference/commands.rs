//! The page of commands and flags, from the binary's own help.

use std::path::Path;

use super::markdown::{paragraph, prose, sentences, table};
use crate::compat::interface::entries;
use crate::harness::{outcome, sandfleet};

const INTRODUCTION: &str = "# Commands\n\n\
    This page has the text of `sandfleet COMMAND --help`. The global options work with every command. \
    [Deployment](../deployment.md#configure) lists the variables that have no flag.\n\n";

pub async fn page() -> String {
    let home = tempfile::tempdir().unwrap();
    let mut page = INTRODUCTION.to_owned();
    let mut unread = vec![String::new()];
    while let Some(words) = unread.pop() {
        let help = help_of(&words, home.path()).await;
        page += &section(&words, &help);
        unread.extend(subcommands(&help).iter().rev().map(|[name, _]| format!("{words} {name}")));
    }
    page
}

async fn help_of(words: &str, home: &Path) -> String {
    let mut command = sandfleet(home);
    // So wide that clap wraps no line.
    command.env("COLUMNS", "10000").args(words.split_whitespace()).arg("-h");
    let (code, help, stderr) = outcome(&mut command).await;
    assert_eq!(code, 0, "{stderr}");
    help
}

/// The name and the text of each entry under the help's headings that are wanted.
fn rows(help: &str, is_wanted: impl Fn(&str) -> bool) -> Vec<[String; 2]> {
    let wanted = entries(help).into_iter().filter(|(heading, _)| is_wanted(heading));
    let rows = wanted.map(|(_, entry)| {
        let (name, about) = entry.split_once("  ").unwrap_or((&entry, ""));
        [name.to_owned(), prose(about).replace("=]", "]")]
    });
    rows.filter(|[name, _]| name != "help" && name != "-h, --help").collect()
}

fn subcommands(help: &str) -> Vec<[String; 2]> {
    rows(help, |heading| heading == "Commands:")
}

fn section(words: &str, help: &str) -> String {
    let level = if words.split_whitespace().count() > 1 { "###" } else { "##" };
    let unindented = help.lines().filter(|line| !line.starts_with(' ') && !line.ends_with(':'));
    let (usage, about): (Vec<_>, Vec<_>) = unindented.partition(|line| line.starts_with("Usage: "));

    let link = |name: &str| format!("[`{name}`](#sandfleet{}-{name})", words.replace(' ', "-"));
    let commands: Vec<_> = subcommands(help).into_iter().map(|[name, about]| [link(&name), about]).collect();
    let options =
        rows(help, |heading| heading != "Commands:" && (heading != "Global options:" || words.is_empty()));
    let options: Vec<_> =
        options.into_iter().map(|[name, about]| [prose(&format!("`{name}`")), about]).collect();
    format!(
        "{level} sandfleet{words}\n\n{}```text\n{}\n```\n\n{}{}",
        paragraph(&sentences(about)),
        usage.concat().trim_start_matches("Usage: "),
        table(["Command", "Does"], &commands),
        table([if words.is_empty() { "Global option" } else { "Option" }, "Meaning"], &options),
    )
}

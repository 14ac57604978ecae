//! Gives a Dockerfile's instructions, each with its place in the text.
//!
//! `parse-dockerfile` reads a here-document of `RUN` only as the first word, and refuses `ENTRYPOINT []`. After
//! either, it is started again on the rest of the text.

use anyhow::{Context, anyhow, ensure};
use parse_dockerfile::{Command, Instruction, RunInstruction};

use super::words::{joined, markers, split};

const MAX_INSTRUCTIONS: usize = 4000;
const SUMMARY_CHARS: usize = 100;

/// Where an instruction stands.
pub(super) struct Source<'a> {
    pub line: usize,
    pub escape: char,
    /// What the instruction's spans count in.
    pub text: &'a str,
    /// Its start, for people to read.
    pub summary: String,
    /// Set for a `RUN` in the shell's form.
    pub script: Option<Script>,
}

pub(super) enum Script {
    /// With any here-documents, which the shell reads itself.
    Command(String),
    /// The instruction is only a here-document.
    Document(String),
}

fn start_of(instruction: &Instruction<'_>) -> Option<usize> {
    let keyword = match instruction {
        Instruction::Add(add) => &add.add,
        Instruction::Arg(arg) => &arg.arg,
        Instruction::Cmd(cmd) => &cmd.cmd,
        Instruction::Copy(copy) => &copy.copy,
        Instruction::Entrypoint(entrypoint) => &entrypoint.entrypoint,
        Instruction::Env(env) => &env.env,
        Instruction::Expose(expose) => &expose.expose,
        Instruction::From(from) => &from.from,
        Instruction::Healthcheck(healthcheck) => &healthcheck.healthcheck,
        Instruction::Label(label) => &label.label,
        Instruction::Maintainer(maintainer) => &maintainer.maintainer,
        Instruction::Onbuild(onbuild) => &onbuild.onbuild,
        Instruction::Run(run) => &run.run,
        Instruction::Shell(shell) => &shell.shell,
        Instruction::Stopsignal(stopsignal) => &stopsignal.stopsignal,
        Instruction::User(user) => &user.user,
        Instruction::Volume(volume) => &volume.volume,
        Instruction::Workdir(workdir) => &workdir.workdir,
        _ => return None,
    };
    Some(keyword.span.start)
}

/// The parser tells the directive only for a text that it can read whole.
fn escape_of(text: &str) -> char {
    let directives: String = text.split_inclusive('\n').take_while(|line| line.starts_with('#')).collect();
    let head = directives + "\nFROM scratch";
    let escape = parse_dockerfile::parse(&head).ok().and_then(|parsed| parsed.parser_directives.escape);
    escape.map_or('\\', |escape| escape.value.value)
}

fn summary(text: &str, escape: char) -> String {
    let mut words = Vec::new();
    for line in text.lines().filter(|line| !line.trim_start().starts_with('#')) {
        let continued = line.trim_end().strip_suffix(escape);
        words.extend(continued.unwrap_or(line).split_whitespace());
        if continued.is_none() || words.len() > SUMMARY_CHARS {
            break;
        }
    }
    let line = words.join(" ");
    line.char_indices().nth(SUMMARY_CHARS).map_or(line.clone(), |(end, _)| format!("{}…", &line[..end]))
}

/// Also gives where the text goes on, if the command has here-documents.
fn script_of(
    run: &RunInstruction<'_>,
    text: &str,
    escape: char,
) -> anyhow::Result<Option<(Script, Option<usize>)>> {
    let Command::Shell(arguments) = &run.arguments else { return Ok(None) };
    let start = run.options.last().map_or(run.run.span.end, |flag| flag.span().end);
    let end = arguments.span.end.max(start);
    let mut command = joined(&text[start..end], escape);
    let words = split(&command);
    let first_line = text[end..].find('\n').map_or(text.len(), |at| end + at + 1);
    let markers = markers(&words, &text[first_line..]);
    let is_only_document = matches!(words[..], [_] | ["<<" | "<<-", _]) && command.starts_with("<<");
    if markers.is_empty() {
        return Ok(Some((Script::Command(command), None)));
    }
    let mut lines = text[first_line..].split_inclusive('\n');
    let mut rest = first_line;
    let mut document = String::new();
    for marker in markers {
        loop {
            let line =
                lines.next().with_context(|| format!("no line {} ends the here-document", marker.end))?;
            rest += line.len();
            let line = if marker.strips_tabs { line.trim_start_matches('\t') } else { line };
            if line.trim_end_matches('\n') == marker.end {
                break;
            }
            document += line;
        }
    }
    command += "\n";
    command += &text[first_line..rest];
    let script = if is_only_document { Script::Document(document) } else { Script::Command(command) };
    Ok(Some((script, Some(rest))))
}

fn is_empty_entrypoint(line: &str) -> bool {
    line.split_whitespace().collect::<String>().eq_ignore_ascii_case("ENTRYPOINT[]")
}

/// `text` has no carriage returns at the ends of its lines.
pub(super) fn read(
    text: &str,
    mut take: impl FnMut(&Source<'_>, &Instruction<'_>) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let escape = escape_of(text);
    let line_starts: Vec<_> = text.match_indices('\n').map(|(at, _)| at + 1).collect();
    // The parser would drop a second byte order mark, and count its spans without it.
    ensure!(!text.starts_with('\u{feff}'), "it starts with two byte order marks: save it again");
    let mut done = 0;
    let mut count = 0;
    'restart: loop {
        let prefix = if done == 0 { String::new() } else { format!("# escape={escape}\nFROM scratch\n") };
        let part = prefix.clone() + &text[done..];
        let in_text = move |at: usize, prefix: &str| (done + at).saturating_sub(prefix.len());
        let line_at = |at| line_starts.partition_point(|&start| start <= in_text(at, &prefix)) + 1;
        let instructions = parse_dockerfile::parse_iter(&part).map_err(|error| anyhow!("{error}"))?;
        for instruction in instructions.skip(usize::from(done > 0)) {
            count += 1;
            ensure!(count <= MAX_INSTRUCTIONS, "it has over {MAX_INSTRUCTIONS} instructions: use fewer");
            let instruction = match instruction {
                Ok(instruction) => instruction,
                Err(error) if error.line() == 0 => return Err(anyhow!("{error}: begin it with FROM")),
                Err(error) => {
                    let mut lines = part.split_inclusive('\n');
                    let start: usize = lines.by_ref().take(error.line() - 1).map(str::len).sum();
                    let line = lines.next().unwrap_or_default();
                    ensure!(
                        is_empty_entrypoint(line),
                        "line {}: {error:#}: {:?}",
                        line_at(start),
                        summary(line, escape)
                    );
                    done = in_text(start + line.len(), &prefix);
                    continue 'restart;
                }
            };
            let start = start_of(&instruction).context("it has an instruction that is not supported")?;
            let line = line_at(start);
            let script = match &instruction {
                Instruction::Run(run) => {
                    script_of(run, &part, escape).with_context(|| format!("line {line}"))?
                }
                _ => None,
            };
            let (script, rest) = script.unzip();
            let source =
                Source { line, escape, text: &part, summary: summary(&part[start..], escape), script };
            take(&source, &instruction).with_context(|| format!("line {line}"))?;
            if let Some(rest) = rest.flatten() {
                done = in_text(rest, &prefix);
                continue 'restart;
            }
        }
        return Ok(());
    }
}

//! Makes steps of a Dockerfile's instructions.
//!
//! Words go into a step as they are written, since only the build knows the base's variables. Those that name local
//! files are expanded here, from what the Dockerfile itself has set.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, anyhow, bail, ensure};
use parse_dockerfile::{Command, Flag, FromInstruction, Instruction, RunInstruction, UnescapedString};
use sandfleet_events::{BuildAction, excerpt};

use super::context::Local;
use super::reader::{Script, Source};
use super::words::{split, with_backslashes};
use crate::expansion::{expand, quote, quote_but_variables};
use crate::source::Platform;

/// Docker passes these to every step with no `ARG`, in either letter case.
const PROXY_ARGS: [&str; 5] = ["HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY", "NO_PROXY", "ALL_PROXY"];
/// Runs `$1` as a file, by the interpreter that follows. What is under `/dev` is in no image.
const RUN_AS_FILE: &str = r#"file=/dev/shm/.script; printf %s "$1" >"$file" && shift && exec "$@" "$file""#;

#[derive(Default)]
pub struct Options {
    pub build_args: BTreeMap<String, String>,
    /// The stage that becomes the template. With none, the last.
    pub target: Option<String>,
    /// The workers'.
    pub platform: Platform,
}

pub(super) enum Base {
    Scratch,
    Stage(usize),
    Image(String),
}

pub(super) struct Copy {
    pub to: String,
    pub owner: Option<String>,
    pub mode: Option<u32>,
}

pub(super) enum Step {
    Action(BuildAction),
    /// `source` is a stage's name or number, or an image.
    CopyFrom {
        source: String,
        paths: Vec<String>,
        copy: Copy,
    },
    CopyLocal {
        sources: Vec<Local>,
        unpacks: bool,
        copy: Copy,
    },
    Note(String),
    /// Fails the build only if the stage is needed.
    Refusal(String),
}

pub(super) struct Line {
    pub number: usize,
    pub summary: String,
    pub step: Step,
}

#[derive(Clone)]
enum Value {
    Text(String),
    Unset,
    /// It depends on a variable of the base.
    Unknown,
}

/// What a stage hands down to one that starts from it.
#[derive(Clone, Default)]
struct Scope {
    shell: Vec<String>,
    args: BTreeMap<String, Value>,
    env: BTreeMap<String, Value>,
}

impl Scope {
    fn value_of(&self, word: &str) -> anyhow::Result<Result<String, String>> {
        let unknown = RefCell::new(None);
        let text = expand(word, &|name| match self.env.get(name).or(self.args.get(name)) {
            Some(Value::Text(text)) => Some(text.clone()),
            Some(Value::Unset) => None,
            // Any value will do that does not fail `${NAME:?}`.
            Some(Value::Unknown) | None => Some(unknown.borrow_mut().get_or_insert(name.to_owned()).clone()),
        })?;
        Ok(unknown.into_inner().map_or(Ok(text), Err))
    }

    fn value(&self, word: &str) -> anyhow::Result<Value> {
        Ok(self.value_of(word)?.map_or(Value::Unknown, Value::Text))
    }

    fn expand(&self, word: &str) -> anyhow::Result<String> {
        self.value_of(word)?.map_err(|name| {
            anyhow!(
                "${name} must be known before the build: set it with ARG or ENV in this stage, or write \\${name}, \
                 or quote the here-document's name"
            )
        })
    }
}

pub(super) struct Stage {
    name: Option<String>,
    pub base: Base,
    pub lines: Vec<Line>,
    scope: Scope,
}

pub(super) struct Draft<'a> {
    options: &'a Options,
    /// The `ARG`s before the first `FROM`, and those that every build has.
    globals: BTreeMap<String, String>,
    declared: BTreeSet<String>,
    pub stages: Vec<Stage>,
}

fn is_proxy(name: &str) -> bool {
    PROXY_ARGS.iter().any(|proxy| proxy.eq_ignore_ascii_case(name))
}

fn unsupported(what: &str, fix: &str) -> anyhow::Error {
    anyhow!("{what} is not supported: {fix}")
}

fn texts(words: &[UnescapedString<'_>]) -> Vec<String> {
    words.iter().map(|word| word.value.to_string()).collect()
}

fn value_of(flag: &Flag<'_>, source: &Source<'_>) -> String {
    flag.value.as_ref().map(|value| word(value, source)).unwrap_or_default()
}

fn word(text: &UnescapedString<'_>, source: &Source<'_>) -> String {
    with_backslashes(&text.value, source.escape)
}

impl<'a> Draft<'a> {
    pub fn new(options: &'a Options) -> Self {
        let platform = options.platform.to_string();
        let (os, architecture) = platform.split_once('/').unwrap_or_default();
        let parts = [("PLATFORM", platform.as_str()), ("OS", os), ("ARCH", architecture), ("VARIANT", "")];
        let of_side = |side| parts.map(|(part, value)| (format!("{side}{part}"), value.to_owned()));
        let globals = ["BUILD", "TARGET"].into_iter().flat_map(of_side).collect();
        Self { options, globals, declared: BTreeSet::new(), stages: Vec::new() }
    }

    pub fn stage_named(&self, name: &str) -> Option<usize> {
        self.stages
            .iter()
            .position(|stage| stage.name.as_ref().is_some_and(|own| own.eq_ignore_ascii_case(name)))
    }

    pub fn unused_args(&self) -> impl Iterator<Item = &String> {
        self.options.build_args.keys().filter(|name| !self.declared.contains(*name) && !is_proxy(name))
    }

    fn expand_global(&self, word: &str) -> anyhow::Result<String> {
        Ok(expand(word, &|name| self.globals.get(name).cloned())?)
    }

    pub fn take(&mut self, source: &Source<'_>, instruction: &Instruction<'_>) -> anyhow::Result<()> {
        let steps = match (instruction, self.stages.last_mut()) {
            (Instruction::From(from), _) => self.begin_stage(from, source)?,
            (Instruction::Arg(arg), None) => return self.set_globals(&word(&arg.arguments, source)),
            (_, None) => bail!("FROM must come first"),
            (_, Some(stage)) => {
                let mut scope = std::mem::take(&mut stage.scope);
                let steps = self.steps(instruction, source, &mut scope);
                self.stages.last_mut().expect("there is a stage").scope = scope;
                steps.unwrap_or_else(|why| vec![Step::Refusal(format!("{why:#}"))])
            }
        };
        let lines =
            steps.into_iter().map(|step| Line { number: source.line, summary: source.summary.clone(), step });
        self.stages.last_mut().expect("there is a stage").lines.extend(lines);
        Ok(())
    }

    fn set_globals(&mut self, text: &str) -> anyhow::Result<()> {
        for pair in split(text) {
            let (name, default) =
                pair.split_once('=').map_or((pair, None), |(name, word)| (name, Some(word)));
            let value = match self.options.build_args.get(name) {
                Some(given) => Some(given.clone()),
                None => default.map(|word| self.expand_global(word)).transpose()?,
            };
            self.declared.insert(name.to_owned());
            self.globals.extend(value.map(|value| (name.to_owned(), value)));
        }
        Ok(())
    }

    fn begin_stage(&mut self, from: &FromInstruction<'_>, source: &Source<'_>) -> anyhow::Result<Vec<Step>> {
        let mut steps = Vec::new();
        for flag in &from.options {
            let (name, own) = (&flag.name.value, &self.options.platform);
            ensure!(name == "platform", unsupported(&format!("FROM --{name}"), "leave it out"));
            let platform = self.expand_global(&value_of(flag, source))?;
            let without_variant = platform.splitn(3, '/').take(2).collect::<Vec<_>>().join("/");
            if !platform.is_empty() && without_variant.parse::<Platform>().ok().as_ref() != Some(own) {
                steps.push(Step::Refusal(format!(
                    "FROM --platform={platform}: the build is for {own}: leave it out, or pass --platform as your \
                     workers are"
                )));
            }
        }
        let image = self.expand_global(&word(&from.image, source))?;
        ensure!(!image.is_empty(), "FROM names nothing: give its ARG a value, before the first FROM");
        let shell = ["/bin/sh", "-c"].map(str::to_owned).into();
        let (base, scope) = match self.stage_named(&image) {
            Some(earlier) => (Base::Stage(earlier), self.stages[earlier].scope.clone()),
            None => (
                if image == "scratch" { Base::Scratch } else { Base::Image(image) },
                Scope { shell, args: BTreeMap::new(), env: BTreeMap::new() },
            ),
        };
        let name = from.as_.as_ref().map(|(_, name)| name.value.to_string());
        if let Some(name) = name.as_ref().filter(|name| self.stage_named(name).is_some()) {
            bail!("there is a stage {} already: give each its own name", excerpt(name));
        }
        let proxies = self.options.build_args.iter().filter(|(name, _)| is_proxy(name));
        let proxies: BTreeMap<_, _> = proxies.map(|(name, value)| (name.clone(), quote(value))).collect();
        steps.extend((!proxies.is_empty()).then_some(Step::Action(BuildAction::Arg(proxies))));
        self.stages.push(Stage { name, base, lines: Vec::new(), scope });
        Ok(steps)
    }

    fn steps(
        &mut self,
        instruction: &Instruction<'_>,
        source: &Source<'_>,
        scope: &mut Scope,
    ) -> anyhow::Result<Vec<Step>> {
        let note = |text: &str| Step::Note(text.to_owned());
        let step = match instruction {
            Instruction::Run(run) => return run_steps(run, source, scope),
            Instruction::Arg(arg) => return self.arg_steps(&word(&arg.arguments, source), scope),
            Instruction::Env(env) => env_step(&word(&env.arguments, source), scope)?,
            Instruction::Copy(copy) => {
                self.copy_step("COPY", &copy.options, &copy.src, &copy.dest, source, scope)?
            }
            Instruction::Add(add) => {
                self.copy_step("ADD", &add.options, &add.src, &add.dest, source, scope)?
            }
            Instruction::Workdir(workdir) => {
                Step::Action(BuildAction::Workdir(word(&workdir.arguments, source)))
            }
            Instruction::User(user) => Step::Action(BuildAction::User(word(&user.arguments, source))),
            Instruction::Shell(shell) => {
                scope.shell = texts(&shell.arguments);
                return Ok(Vec::new());
            }
            Instruction::Cmd(_) => note("CMD is not run: to start a service in each sandbox, pass --start"),
            Instruction::Entrypoint(_) => {
                note("ENTRYPOINT is not run: to start a service in each sandbox, pass --start")
            }
            Instruction::Healthcheck(_) => {
                note("HEALTHCHECK is not run: to wait for a service, pass --ready")
            }
            Instruction::Volume(_) => note("VOLUME mounts nothing: name volumes in a claim"),
            Instruction::Expose(_)
            | Instruction::Label(_)
            | Instruction::Maintainer(_)
            | Instruction::Stopsignal(_) => {
                return Ok(Vec::new());
            }
            _ => {
                let name = source.summary.split(' ').next().unwrap_or_default().to_uppercase();
                return Err(unsupported(&name, "put its steps in the Dockerfile that needs them"));
            }
        };
        Ok(vec![step])
    }

    fn arg_steps(&mut self, text: &str, scope: &mut Scope) -> anyhow::Result<Vec<Step>> {
        let mut steps = Vec::new();
        for pair in split(text) {
            let (name, default) =
                pair.split_once('=').map_or((pair, None), |(name, word)| (name, Some(word)));
            ensure!(!name.is_empty(), "ARG has no name: write ARG NAME=VALUE");
            self.declared.insert(name.to_owned());
            let given = self.options.build_args.get(name).map(|value| quote(value));
            let word =
                given.or(default.map(str::to_owned)).or(self.globals.get(name).map(|value| quote(value)));
            let Some(word) = word else {
                scope.args.entry(name.to_owned()).or_insert(Value::Unset);
                continue;
            };
            scope.args.insert(name.to_owned(), scope.value(&word)?);
            steps.push(Step::Action(BuildAction::Arg([(name.to_owned(), word)].into())));
        }
        Ok(steps)
    }

    fn copy_step(
        &self,
        keyword: &str,
        flags: &[Flag<'_>],
        sources: &[parse_dockerfile::Source<'_>],
        to: &UnescapedString<'_>,
        source: &Source<'_>,
        scope: &Scope,
    ) -> anyhow::Result<Step> {
        let mut copy = Copy { to: word(to, source), owner: None, mode: None };
        let mut from = None;
        for flag in flags {
            let value = value_of(flag, source);
            match &*flag.name.value {
                "from" if keyword == "COPY" => {
                    from = Some(scope.expand(&value).or_else(|_| self.expand_global(&value))?)
                }
                "chown" => copy.owner = Some(value),
                "chmod" => {
                    let mode =
                        u32::from_str_radix(&scope.expand(&value)?, 8).ok().filter(|&mode| mode <= 0o7777);
                    let what = format!("{keyword} --chmod={value}");
                    copy.mode =
                        Some(mode.ok_or_else(|| unsupported(&what, "write it in octal, such as 755"))?);
                }
                // It changes only how Docker caches the step.
                "link" => {}
                name => return Err(unsupported(&format!("{keyword} --{name}"), "leave it out")),
            }
        }
        let (mut paths, mut locals) = (Vec::new(), Vec::new());
        for given in sources {
            match given {
                parse_dockerfile::Source::Path(path) if from.is_some() => paths.push(word(path, source)),
                parse_dockerfile::Source::Path(path) => {
                    let path = scope.expand(&word(path, source))?;
                    if path.contains("://") || path.starts_with("git@") {
                        return Err(unsupported(&format!("{keyword} of a URL"), "use RUN with curl or git"));
                    }
                    locals.push(Local::Path(path));
                }
                parse_dockerfile::Source::HereDoc(document) if from.is_none() => {
                    let name = source.text[document.span.end..].lines().next().unwrap_or_default().to_owned();
                    let content = match document.expand {
                        true => scope.expand(&quote_but_variables(&document.value))?,
                        false => document.value.to_string(),
                    };
                    locals.push(Local::Document { name, content });
                }
                _ => return Err(unsupported("COPY --from with a here-document", "use two instructions")),
            }
        }
        ensure!(from.as_deref() != Some(""), "COPY --from names nothing: name a stage or an image");
        Ok(match from {
            Some(source) => Step::CopyFrom { source, paths, copy },
            None => Step::CopyLocal { sources: locals, unpacks: keyword == "ADD", copy },
        })
    }
}

fn env_step(text: &str, scope: &mut Scope) -> anyhow::Result<Step> {
    let words = split(text);
    let pairs = match words.first().filter(|first| !first.contains('=')) {
        Some(_) if words.len() == 1 => None,
        // The older form, whose value is the rest of the line.
        Some(name) => Some(vec![(*name, text.trim_start()[name.len()..].trim())]),
        None => words.iter().map(|pair| pair.split_once('=')).collect(),
    };
    let mut variables = BTreeMap::new();
    let mut values = Vec::new();
    for (name, word) in
        pairs.context("ENV has a name with no value: write ENV NAME=VALUE, and quote spaces")?
    {
        let name = scope.expand(name)?;
        ensure!(!name.is_empty(), "ENV has a value with no name: write ENV NAME=VALUE");
        values.push((name.clone(), scope.value(word)?));
        variables.insert(name, word.to_owned());
    }
    scope.env.extend(values);
    Ok(Step::Action(BuildAction::Env(variables)))
}

fn run_steps(run: &RunInstruction<'_>, source: &Source<'_>, scope: &Scope) -> anyhow::Result<Vec<Step>> {
    let mut steps = Vec::new();
    for flag in &run.options {
        let value = value_of(flag, source);
        match (&*flag.name.value, value.as_str()) {
            ("network", "default") | ("security", "sandbox") => {}
            ("mount", _) if value.split(',').any(|part| part == "type=cache") => {
                let note =
                    "RUN --mount=type=cache keeps nothing between builds, and its files stay in the template";
                steps.push(Step::Note(note.to_owned()));
            }
            ("mount", _) => {
                let fix = "COPY the files, or for a secret use --header";
                return Err(unsupported(&format!("RUN --mount={value}"), fix));
            }
            (name, _) => return Err(unsupported(&format!("RUN --{name}"), "leave it out")),
        }
    }
    let in_shell = |script: &String| scope.shell.iter().chain([script]).cloned().collect();
    let command = match (&source.script, &run.arguments) {
        (Some(Script::Document(script)), _) if script.starts_with("#!") => {
            let interpreter = script[2..].lines().next().unwrap_or_default().trim();
            let interpreter = interpreter.splitn(2, [' ', '\t']).map(str::trim);
            ["/bin/sh", "-c", RUN_AS_FILE, "sh", script]
                .into_iter()
                .chain(interpreter)
                .map(str::to_owned)
                .collect()
        }
        (Some(Script::Command(script) | Script::Document(script)), _) => in_shell(script),
        (None, Command::Exec(words)) => texts(&words.value),
        (None, _) => return Err(unsupported("this form of RUN", "write a command")),
    };
    steps.push(Step::Action(BuildAction::Run { command, user: None }));
    Ok(steps)
}

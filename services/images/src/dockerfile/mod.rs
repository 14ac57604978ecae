//! Turns a Dockerfile and its context into the stages of a build, and the files that those need uploaded.
//!
//! `reader` gives the instructions, and `draft` makes steps of them. Only the stages that the target needs are then
//! finished, so that, as in Docker, no other can fail a build.

mod context;
mod draft;
mod ignore;
mod reader;
#[cfg(test)]
mod tests;
mod upload;
mod words;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context as _, bail, ensure};
use sandfleet_events::{BuildAction, BuildBase, BuildCopy, BuildStage, BuildStep, CopySource, excerpt, text};

use context::Context;
pub use draft::Options;
use draft::{Base, Copy, Draft, Line, Step};
pub use upload::Upload;

/// That of a plan.
const MAX_BYTES: u64 = 256 << 10;
const MAX_STAGES: usize = 256;

#[derive(Default)]
pub struct Translation {
    pub stages: Vec<BuildStage>,
    pub uploads: Vec<Upload>,
    /// What has no effect here, for the user to read.
    pub notes: Vec<String>,
}

/// `file` is the Dockerfile, and `folder` what it may copy from.
pub fn translate(file: &Path, folder: &Path, options: &Options) -> anyhow::Result<Translation> {
    let text = read_text(file)?;
    let context = Context::open(folder, file)?;
    let translating = || {
        let mut draft = Draft::new(options);
        reader::read(&text, |source, instruction| draft.take(source, instruction))?;
        ensure!(draft.stages.len() <= MAX_STAGES, "it has over {MAX_STAGES} stages: use fewer");
        let target = match &options.target {
            Some(name) => draft
                .stage_named(name)
                .with_context(|| format!("it has no stage {}: name one that has AS", excerpt(name)))?,
            None => draft.stages.len().checked_sub(1).context("it has no FROM")?,
        };
        let mut finisher = Finisher {
            draft: &draft,
            context: &context,
            numbers: BTreeMap::new(),
            done: Translation::default(),
        };
        finisher.stage(target)?;
        let unused = draft.unused_args().map(|name| format!("no ARG uses the build argument {name}"));
        finisher.done.notes.extend(unused);
        anyhow::Ok(finisher.done)
    };
    translating().with_context(|| file.display().to_string())
}

/// As editors save it, and with plain line ends.
fn read_text(file: &Path) -> anyhow::Result<String> {
    let reading = || {
        let mut bytes = Vec::new();
        std::io::Read::read_to_end(
            &mut std::io::Read::take(std::fs::File::open(file)?, MAX_BYTES + 1),
            &mut bytes,
        )?;
        ensure!(
            bytes.len() as u64 <= MAX_BYTES,
            "it is over 256 KiB: put long scripts in files of their own"
        );
        anyhow::Ok(text::decode(&bytes)?.replace("\r\n", "\n"))
    };
    reading().with_context(|| format!("cannot read {}", file.display()))
}

struct Finisher<'a> {
    draft: &'a Draft<'a>,
    context: &'a Context,
    /// For a stage of the draft, its number in the plan. None while its own sources are being finished.
    numbers: BTreeMap<usize, Option<u32>>,
    done: Translation,
}

impl Finisher<'_> {
    /// Adds the stage after those that it needs, and gives its number.
    fn stage(&mut self, place: usize) -> anyhow::Result<u32> {
        if let Some(number) = self.numbers.get(&place) {
            return number.context("the stages need each other: break the circle");
        }
        self.numbers.insert(place, None);
        let stage = &self.draft.stages[place];
        let from = match &stage.base {
            Base::Scratch => BuildBase::Scratch,
            Base::Stage(earlier) => BuildBase::Stage(self.stage(*earlier)?),
            Base::Image(reference) => BuildBase::Image { reference: reference.clone(), login: None },
        };
        let mut steps = Vec::new();
        for line in &stage.lines {
            let actions = self.actions(line).with_context(|| format!("line {}", line.number))?;
            steps.extend(actions.into_iter().map(|action| {
                let label = format!("line {}: {}", line.number, summary_of(&action, line));
                let mut step = BuildStep::new(action);
                step.label = Some(label);
                step
            }));
        }
        let number = self.add(BuildStage::new(from, steps));
        self.numbers.insert(place, Some(number));
        Ok(number)
    }

    fn add(&mut self, stage: BuildStage) -> u32 {
        self.done.stages.push(stage);
        self.done.stages.len() as u32 - 1
    }

    fn actions(&mut self, line: &Line) -> anyhow::Result<Vec<BuildAction>> {
        Ok(match &line.step {
            Step::Action(action) => vec![action.clone()],
            Step::Refusal(why) => bail!("{why}"),
            Step::Note(note) => {
                self.done.notes.push(format!("line {}: {note}", line.number));
                Vec::new()
            }
            Step::CopyFrom { source, paths, copy } => {
                let number = match self.draft.stage_named(source).or(source.parse().ok()) {
                    Some(place) if place < self.draft.stages.len() => self.stage(place)?,
                    Some(place) => bail!("COPY --from={place}: there is no such stage: count them from 0"),
                    None => {
                        let image = BuildBase::Image { reference: source.clone(), login: None };
                        self.add(BuildStage::new(image, Vec::new()))
                    }
                };
                vec![copy_action(CopySource::Stage(number), paths.clone(), copy.to.clone(), copy)]
            }
            Step::CopyLocal { sources, unpacks, copy } => {
                let mut actions = Vec::new();
                let uploads = self.context.select(sources, *unpacks)?;
                let is_alone = uploads.len() == 1;
                for upload in uploads {
                    let (path, to) = match upload.only_file() {
                        Some(name) if is_alone => (name, copy.to.clone()),
                        Some(name) => (name, format!("{}/", copy.to)),
                        None => (".".to_owned(), format!("{}/", copy.to)),
                    };
                    actions.push(copy_action(CopySource::Files(upload.hash), vec![path], to, copy));
                    self.done.uploads.push(upload);
                }
                if actions.is_empty() {
                    self.done
                        .notes
                        .push(format!("line {}: no file matches, so nothing is copied", line.number));
                }
                actions
            }
        })
    }
}

/// A label is logged in the clear, so it has no variable's value.
fn summary_of(action: &BuildAction, line: &Line) -> String {
    let names =
        |variables: &BTreeMap<String, String>| variables.keys().cloned().collect::<Vec<_>>().join(" ");
    match action {
        BuildAction::Env(variables) => format!("ENV {}", names(variables)),
        BuildAction::Arg(variables) => format!("ARG {}", names(variables)),
        _ => line.summary.clone(),
    }
}

fn copy_action(from: CopySource, paths: Vec<String>, to: String, options: &Copy) -> BuildAction {
    let mut copy = BuildCopy::new(from, paths, to);
    copy.owner.clone_from(&options.owner);
    copy.mode = options.mode;
    BuildAction::Copy(copy)
}

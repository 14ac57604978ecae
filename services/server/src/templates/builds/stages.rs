//! Builds a plan's stages. Each step that changes files is taken from the cache, or else run and put there.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use sandfleet_events::{
    ApiError, BuildAction, BuildBase, BuildCopy, BuildPlan, BuildStep, CacheOrigin, Cached, Checkpoint,
    CopySource, Digest, Encoding, ErrorCode, Image, Labels, RegistryLogin, Template, TemplateId, TemplateKey,
    TemplateSettings, excerpt,
};
use sandfleet_images::stand_ins;
use sandfleet_model::{BuildCommand, upload_key};
use serde::Serialize;

use super::copy::{Side, Wanted};
use super::fault::Fault;
use super::run::Run;
use super::sandbox::{Command, StepSandbox};
use super::stage::{Stage, absolute};
use crate::errors::lacks_key;
use crate::state::Pull;

/// A step that changes files. With the files that it starts from, this is all that its result depends on.
#[derive(Serialize)]
enum Change<'a> {
    Run {
        words: &'a [String],
        env: BTreeMap<String, String>,
        user: Option<String>,
    },
    /// `content` stands for the bytes of the upload, wherever those are stored.
    CopyUpload {
        content: Digest,
        #[serde(skip)]
        pieces: Digest,
        wanted: Wanted,
    },
    CopyStage {
        files: Image,
        wanted: Wanted,
    },
    MakeFolder {
        path: &'a str,
    },
    /// Makes a layer of the files that a snapshot has in its checkpoint.
    Unpack(Arc<Checkpoint>),
}

/// The stages that the last one needs, and itself.
fn needed_stages(plan: &BuildPlan) -> BTreeSet<usize> {
    let mut needed = BTreeSet::from([plan.stages.len().saturating_sub(1)]);
    for (number, stage) in plan.stages.iter().enumerate().rev() {
        if !needed.contains(&number) {
            continue;
        }
        if let BuildBase::Stage(base) = stage.from {
            needed.insert(base as usize);
        }
        for step in &stage.steps {
            if let BuildAction::Copy(BuildCopy { from: CopySource::Stage(source), .. }) = step.action {
                needed.insert(source as usize);
            }
        }
    }
    needed
}

fn label_of_base(base: &BuildBase) -> String {
    match base {
        BuildBase::Template(name) => format!("FROM {name}"),
        BuildBase::Image { reference, .. } => format!("FROM {reference}"),
        BuildBase::Stage(number) => format!("FROM stage {number}"),
        BuildBase::Host => "FROM the worker's /usr".to_owned(),
        _ => "FROM scratch".to_owned(),
    }
}

/// The values of variables are left out, as they may be secrets.
fn label_of(step: &BuildStep) -> String {
    let names =
        |variables: &BTreeMap<String, String>| variables.keys().cloned().collect::<Vec<_>>().join(" ");
    step.label.clone().unwrap_or_else(|| match &step.action {
        BuildAction::Run { command, .. } => format!("RUN {}", command.join(" ")),
        BuildAction::Copy(copy) => format!("COPY {} {}", copy.paths.join(" "), copy.to),
        BuildAction::Env(variables) => format!("ENV {}", names(variables)),
        BuildAction::Arg(variables) => format!("ARG {}", names(variables)),
        BuildAction::Workdir(path) => format!("WORKDIR {path}"),
        BuildAction::User(user) => format!("USER {user}"),
        _ => String::new(),
    })
}

fn unknown() -> Fault {
    Fault::new("this release does not know such a step: upgrade the servers")
}

pub(super) struct Builder<'a> {
    pub run: &'a Run,
    pub settings: TemplateSettings,
    built: BTreeMap<usize, Stage>,
}

impl<'a> Builder<'a> {
    pub fn new(run: &'a Run) -> Result<Self, ApiError> {
        let mut builder = Self { run, settings: TemplateSettings::default(), built: BTreeMap::new() };
        let stages = &run.job.plan.stages;
        let mut first_base = stages.last().map(|stage| &stage.from);
        while let Some(&BuildBase::Stage(number)) = first_base {
            first_base = stages.get(number as usize).map(|stage| &stage.from);
        }
        let replaced = builder.own_keys().first().and_then(|key| run.api.view.template_at(key).ok());
        let base = first_base.and_then(|base| builder.template_for(base).ok().flatten());
        if let Some(template) = replaced.as_ref().or(base.as_ref()) {
            builder.settings = template.settings.clone();
            builder.settings.warm = replaced.as_ref().map_or(0, |replaced| replaced.settings.warm);
        }
        builder.settings = run.build.settings_over(&builder.settings)?;
        Ok(builder)
    }

    /// Those of the templates that the build makes.
    pub fn own_keys(&self) -> Vec<TemplateKey> {
        let build = &self.run.build;
        let tenant = (!build.shared).then(|| build.tenant.clone());
        build.templates().into_iter().map(|name| TemplateKey { name, tenant: tenant.clone() }).collect()
    }

    /// For a shared build, a shared template hides that of its tenant, and not the other way round.
    fn template(&self, name: &TemplateId) -> Result<Arc<Template>, ApiError> {
        let view = &self.run.api.view;
        let shared = view.template_at(&TemplateKey { name: name.clone(), tenant: None });
        shared
            .ok()
            .filter(|_| self.run.build.shared)
            .map_or_else(|| view.template(self.run.tenant(), name), Ok)
    }

    /// The template that is being built stands in for no image, or each build would lie on the last.
    fn template_for(&self, base: &BuildBase) -> Result<Option<Arc<Template>>, ApiError> {
        match base {
            BuildBase::Template(name) => self.template(name).map(Some),
            BuildBase::Image { reference, .. } => {
                let own_keys = self.own_keys();
                let mut found = stand_ins(reference)
                    .into_iter()
                    .filter_map(|name| self.template(&name.parse().ok()?).ok());
                Ok(found.find(|template| !own_keys.contains(&template.key())))
            }
            _ => Ok(None),
        }
    }

    /// Gives the last stage.
    pub async fn build_stages(&mut self) -> Result<Stage, Fault> {
        let run = self.run;
        let (plan, log) = (&run.api.whole_plan(run.tenant(), run.build.id, &run.job)?, &run.log);
        let needed = needed_stages(plan);
        let total: usize = plan.stages.iter().map(|stage| stage.steps.len()).sum();
        let mut earlier_steps = 0;
        for (number, wanted) in plan.stages.iter().enumerate() {
            let first = earlier_steps + 1;
            earlier_steps += wanted.steps.len();
            if !needed.contains(&number) {
                continue;
            }
            let label = label_of_base(&wanted.from);
            log.enter("base", &label);
            log.say(&label);
            let mut stage = self.open_base(&wanted.from).await?;
            stage.starts_in_home = wanted.starts_in_home;
            for (count, step) in (first..).zip(&wanted.steps) {
                log.enter(&step.name.clone().unwrap_or_else(|| count.to_string()), &label_of(step));
                stage.is_forced |= step.force;
                let heading = format!("[{count}/{total}] {}", log.place().1);
                self.take_step(&mut stage, &step.action, &heading).await?;
            }
            self.built.insert(number, stage);
        }
        Ok(self.built.pop_last().map(|(_, stage)| stage).unwrap_or_default())
    }

    fn stage(&self, number: u32) -> Result<&Stage, Fault> {
        self.built.get(&(number as usize)).ok_or_else(|| Fault::new(format!("stage {number} is not built")))
    }

    async fn open_base(&self, base: &BuildBase) -> Result<Stage, Fault> {
        let is_forced = self.run.job.plan.force;
        if let Some(template) = self.template_for(base)? {
            let mut stage = Stage::new(self.run.open_image(template.image).await?, false, is_forced);
            // A build's own checkpoint has only what its startup does again.
            if let Some(checkpoint) = template.checkpoint.as_deref().filter(|_| template.build.is_none()) {
                let files = Arc::new(Checkpoint { memory: None, ..checkpoint.clone() });
                self.change(&mut stage, Change::Unpack(files), "The files of the snapshot").await?;
            }
            return Ok(stage);
        }
        let mut image = Image::default();
        match base {
            BuildBase::Scratch => {}
            BuildBase::Host => image.is_on_host = true,
            BuildBase::Stage(earlier) => return self.stage(*earlier).cloned(),
            BuildBase::Image { reference, login } => image = self.pull(reference, login.clone()).await?,
            _ => return Err(unknown()),
        }
        Ok(Stage::new(image, false, is_forced))
    }

    async fn pull(&self, reference: &str, login: Option<RegistryLogin>) -> Result<Image, Fault> {
        let (run, plan) = (self.run, &self.run.job.plan);
        let pull = Pull {
            caller: run.caller.clone(),
            tenant: run.tenant().clone(),
            reference: reference.to_owned(),
            login,
            pool: plan.pool.clone().unwrap_or_default(),
            selector: Labels::default(),
            egress: plan.egress.clone(),
            refresh: (plan.pull || plan.force) && run.attempt == 0,
        };
        let pulled = run.api.pull(pull, |line: &str| run.log.say(line)).await?;
        run.hold_layers(&pulled.image).await;
        run.log.say(&format!("The image is {}", pulled.name));
        Ok(pulled.image.clone())
    }

    async fn take_step(&self, stage: &mut Stage, action: &BuildAction, heading: &str) -> Result<(), Fault> {
        match action {
            BuildAction::Run { command, user } => {
                let user = user.clone().or_else(|| stage.user());
                let change = Change::Run { words: command, env: stage.variables(), user };
                return self.change(stage, change, heading).await;
            }
            BuildAction::Copy(copy) => {
                let change = self.plan_copy(stage, copy)?;
                return self.change(stage, change, heading).await;
            }
            BuildAction::Workdir(word) => {
                let mut path = stage.expand(word)?;
                if !path.starts_with('/') && stage.workdir().is_none() {
                    path = self.resolve_in_home(stage, &path).await?;
                }
                let start = stage.workdir().unwrap_or_default();
                let path = absolute(start.as_ref(), &path).to_string_lossy().into_owned();
                self.change(stage, Change::MakeFolder { path: &path }, heading).await?;
                stage.image.workdir = Some(path);
                // The template's commands start here, so they must not default to a user who cannot write to it.
                stage.image.user = stage.user();
                return Ok(());
            }
            BuildAction::Env(words) => stage.set_variables(words, true)?,
            BuildAction::Arg(words) => stage.set_variables(words, false)?,
            BuildAction::User(word) => {
                stage.image.user = Some(stage.expand(word)?).filter(|user| !user.is_empty())
            }
            _ => return Err(unknown()),
        }
        self.run.log.say(heading);
        Ok(())
    }

    /// Only the stage's own files say where a home is.
    async fn resolve_in_home(&self, stage: &Stage, path: &str) -> Result<String, Fault> {
        let sandbox = self.run.claim(&stage.files(), None, &self.settings).await?;
        let path = Side { sandbox: &sandbox, stage }.resolve(path).await?;
        sandbox.release().await;
        Ok(path)
    }

    fn plan_copy(&self, stage: &Stage, copy: &BuildCopy) -> Result<Change<'static>, Fault> {
        let mut wanted = Wanted {
            paths: copy.paths.clone(),
            to: stage.expand(&copy.to)?,
            owner: copy.owner.as_deref().map(|owner| stage.expand(owner)).transpose()?,
            mode: copy.mode,
        };
        match copy.from {
            CopySource::Stage(number) => {
                wanted.paths = copy.paths.iter().map(|path| stage.expand(path)).collect::<Result<_, _>>()?;
                if let Some(place) = wanted.paths.iter().position(String::is_empty) {
                    let word = excerpt(&copy.paths[place]);
                    return Err(Fault::new(format!("the path {word} is empty: set its variables")));
                }
                Ok(Change::CopyStage { files: self.stage(number)?.files(), wanted })
            }
            CopySource::Files(hash) => {
                match self.run.api.view.builds().cached(self.run.tenant(), upload_key(hash)) {
                    Some(Cached { image, origin: CacheOrigin::Upload { content }, .. }) => {
                        self.run.taken().used_keys.push(upload_key(hash));
                        Ok(Change::CopyUpload { content, pieces: image, wanted })
                    }
                    _ => Err(Fault::new(format!("the files {hash} are gone: upload them again"))),
                }
            }
            _ => Err(unknown()),
        }
    }

    /// The log has it, so with no secret in it a reader could test guesses of the step's variables. With no tenant in
    /// it, a tenant could have the server test them.
    async fn cache_key(&self, stage: &Stage, change: &Change<'_>) -> Result<Digest, ApiError> {
        let run = self.run;
        run.api.ensure_data_key(&run.caller).await?;
        let inputs = (run.tenant(), stage.files(), stage.user(), stage.workdir(), change);
        let keys = run.api.keys();
        let key = keys.current().ok_or_else(lacks_key)?;
        Ok(key.sign("build step", &[&Encoding::MessagePack.encode(&inputs)]).into())
    }

    async fn change(&self, stage: &mut Stage, change: Change<'_>, heading: &str) -> Result<(), Fault> {
        let run = self.run;
        let key = self.cache_key(stage, &change).await?;
        run.taken().used_keys.push(key);
        if let Some(files) = self.cached(key, stage.is_forced).await? {
            run.log.say(&format!("{heading} (cached)"));
            run.taken().totals.steps_cached += 1;
            stage.image.layers = files.layers;
            return Ok(());
        }

        run.log.say(heading);
        let checkpoint =
            if let Change::Unpack(checkpoint) = &change { Some(Arc::clone(checkpoint)) } else { None };
        let sandbox = run.claim(&stage.files(), checkpoint, &self.settings).await?;
        self.apply(&sandbox, stage, change).await?;
        let capture = sandbox.capture(None).await?;
        run.hold(capture.template.image).await;
        run.hold_layers(&capture.image).await;
        stage.image.layers.clone_from(&capture.image.layers);
        let bytes = capture.image.layers.last().map_or(0, |layer| layer.bytes);
        let entry = Cached {
            image: capture.template.image,
            bytes,
            origin: CacheOrigin::Step { build: run.build.id },
        };
        let caching = BuildCommand::Cache { tenant: run.tenant().clone(), key, entry };
        // The build's holds keep a step that the cache has no room for.
        if let Err(error) = run.api.control_builds(&run.caller, caching).await {
            run.log.say(&format!("The step is not cached: {error}"));
        }
        futures::join!(run.api.close_capture(capture), sandbox.release());
        run.taken().totals.steps_run += 1;
        Ok(())
    }

    /// A forced build takes only what it has made itself, before it was broken off.
    async fn cached(&self, key: Digest, is_forced: bool) -> Result<Option<Image>, Fault> {
        let run = self.run;
        let is_usable =
            |entry: &Cached| !is_forced || entry.origin == CacheOrigin::Step { build: run.build.id };
        let Some(entry) = run.api.view.builds().cached(run.tenant(), key).filter(is_usable) else {
            return Ok(None);
        };
        match run.open_image(entry.image).await {
            Err(error) if matches!(error.code, ErrorCode::NotFound | ErrorCode::Internal) => Ok(None),
            opened => Ok(Some(opened?)),
        }
    }

    async fn apply(&self, sandbox: &StepSandbox<'_>, stage: &Stage, change: Change<'_>) -> Result<(), Fault> {
        let target = Side { sandbox, stage };
        match change {
            Change::Run { words, env, user } => {
                let command =
                    Command { words: words.to_vec(), env, user, workdir: stage.workdir(), is_quiet: false };
                // An image may name a workdir that it lacks.
                if let Some(workdir) = &stage.image.workdir {
                    target.make_folder(workdir, stage.root()).await?;
                }
                match sandbox.exec(&command).await? {
                    0 => Ok(()),
                    exit_code => Err(sandbox.explain_exit("the command", exit_code).await),
                }
            }
            Change::CopyUpload { pieces, wanted, .. } => {
                target.copy_from_upload(&self.run.open_image(pieces).await?, &wanted).await
            }
            Change::CopyStage { files, wanted } => {
                let source = self.run.claim(&files, None, &self.settings).await?;
                let stage = Stage::new(files, false, false);
                target.copy_from_stage(Side { sandbox: &source, stage: &stage }, &wanted).await?;
                source.release().await;
                Ok(())
            }
            Change::MakeFolder { path } => target.make_folder(path, stage.user()).await,
            Change::Unpack(_) => Ok(()),
        }
    }
}

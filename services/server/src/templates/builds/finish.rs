//! Makes templates of a build's last stage. One with a startup gets a checkpoint in which its service is up.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use sandfleet_bus::internal::Backoff;
use sandfleet_events::{Ability, Checkpoint, Image, KeySource, Saved, Startup, Template, Uid};
use tokio::time::{sleep, timeout};

use super::fault::Fault;
use super::sandbox::{Command, StepSandbox};
use super::stage::Stage;
use super::stages::Builder;
use crate::errors::lacks_key;
use crate::templates::manifests::check_image;
use crate::templates::snapshots::OpenCapture;

const FIRST_CHECK_DELAY: Duration = Duration::from_millis(50);
const MAX_CHECK_DELAY: Duration = Duration::from_millis(500);
/// With no ready check, a service has this long to come up, or to fail.
const SETTLE_TIME: Duration = Duration::from_secs(1);

pub(super) struct Finished {
    pub templates: Vec<Template>,
    /// It keeps their checkpoint until they are saved.
    pub capture: Option<OpenCapture>,
}

fn set_checkpoint(template: &mut Template, checkpoint: Option<Arc<Checkpoint>>) {
    let parts = checkpoint.iter().flat_map(|checkpoint| &checkpoint.parts);
    template.bytes = parts.fold(template.bytes, |sum, part| sum.saturating_add(part.bytes));
    template.checkpoint = checkpoint;
}

impl Builder<'_> {
    pub async fn finish(&self, stage: Stage) -> Result<Finished, Fault> {
        let run = self.run;
        run.log.enter("finalize", "save the template");
        let mut image = stage.image;
        let startup = run.job.plan.startup.clone().or(image.startup.take());
        image.startup = startup.filter(|startup| !startup.command.is_empty());
        if !(image.is_on_host && image.layers.is_empty()) {
            check_image(&image)?;
        }
        let mut template = run.template_of(run.store_image(&image).await?, &image, &self.settings);
        template.check()?;
        let mut capture = None;
        if let Some(startup) = &image.startup {
            let label = format!("start {}", startup.command.join(" "));
            run.log.enter("finalize", &label);
            let checkpoint = match self.started_before(&template).filter(|_| !stage.is_forced) {
                Some(earlier) => {
                    run.log.say(&format!("{label} (cached)"));
                    earlier.checkpoint.clone()
                }
                None => {
                    run.log.say(&label);
                    capture = self.start_and_save(&image, startup).await?;
                    capture.as_ref().and_then(|capture| capture.template.checkpoint.clone())
                }
            };
            set_checkpoint(&mut template, checkpoint);
            run.log.enter("finalize", "save the template");
        }
        let names = run.build.templates();
        run.log
            .say(&format!("Saving {}", names.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")));
        let templates = names.into_iter().map(|name| run.api.under_tag(&template, name)).collect();
        Ok(Finished { templates, capture })
    }

    /// A tag of the same name whose build has started this very image at this size.
    fn started_before(&self, wanted: &Template) -> Option<Arc<Template>> {
        let is_same = |earlier: &Arc<Template>| {
            let [before, now] = [&earlier.settings, &wanted.settings];
            earlier.build.is_some()
                && earlier.pin() == wanted.pin()
                && before.memory_mib == now.memory_mib
                && (before.warm > 0) == (now.warm > 0)
                && (earlier.checkpoint.is_some()
                    || now.warm > 0
                    || !self.run.pool_offers(Ability::Checkpoints))
        };
        self.run.api.view.template_tags(&wanted.key()).into_iter().find(is_same)
    }

    /// None if the sandboxes of the template are to run the startup as they boot.
    async fn start_and_save(&self, image: &Image, startup: &Startup) -> Result<Option<OpenCapture>, Fault> {
        let run = self.run;
        // The guest would run the startup itself, and keep its output and its failure from the build.
        let mut idle = image.clone();
        idle.startup = None;
        let sandbox = run.claim(&idle, None, &self.settings).await?;
        start(&sandbox, startup).await?;

        let record = run.api.view.sandbox(&sandbox.record.key)?;
        let mut capture = None;
        if self.settings.warm > 0 {
            run.log.say("The template is kept warm, so each sandbox starts the service as it is claimed");
        } else if record.saves().is_none_or(|saves| saves.keeps != Saved::Memory) {
            run.log.say("This driver cannot save memory, so each sandbox starts the service as it boots");
        } else {
            run.log.say("Saving its memory");
            let salt = if run.build.shared { KeySource::SHARED_SALT } else { Uid(rand::random()) };
            let key = run.api.keys().key_source(None, salt).ok_or_else(lacks_key)?;
            capture = Some(sandbox.capture(Some(key)).await?);
        }
        sandbox.release().await;
        Ok(capture)
    }
}

/// Returns once the service is ready.
async fn start(sandbox: &StepSandbox<'_>, startup: &Startup) -> Result<(), Fault> {
    let service =
        Command { words: startup.command.clone(), user: startup.user.clone(), ..Command::default() };
    let running = async {
        match sandbox.exec(&service).await {
            // It may have left a daemon.
            Ok(0) => pending().await,
            Ok(exit_code) => sandbox.explain_exit("the start command", exit_code).await,
            Err(fault) => fault,
        }
    };
    tokio::select! {
        biased;
        fault = running => Err(fault),
        ready = until_ready(sandbox, startup) => ready,
    }
}

async fn until_ready(sandbox: &StepSandbox<'_>, startup: &Startup) -> Result<(), Fault> {
    if startup.ready.is_empty() {
        sleep(SETTLE_TIME).await;
        return Ok(());
    }
    let log = &sandbox.run.log;
    log.say(&format!("Waiting for {}", startup.ready.join(" ")));
    let check = |is_quiet| Command {
        words: startup.ready.clone(),
        user: startup.user.clone(),
        is_quiet,
        ..Command::default()
    };
    let checking = async {
        let mut backoff = Backoff::new(FIRST_CHECK_DELAY, MAX_CHECK_DELAY);
        // The first attempt's output shows a check that can never pass, such as one with no `curl`.
        let mut command = check(false);
        while sandbox.exec(&command).await? != 0 {
            command = check(true);
            backoff.wait().await;
        }
        Ok(())
    };
    let limit = humantime::format_duration(startup.timeout());
    let late =
        |_| Err(Fault::new(format!("the ready check did not pass within {limit}: see the service's output")));
    timeout(startup.timeout(), checking).await.unwrap_or_else(late)
}

//! Makes a plan of what `Template.build` sends.

use axum::http::Method;
use sandfleet_events::{
    ApiError, BuildAction, BuildBase, BuildCopy, BuildPlan, BuildStage, BuildStep, CopySource, Digest,
    RegistryLogin, Startup, TemplateId, excerpt,
};
use sandfleet_images::{quote, quote_but_variables};
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::http::e2b::call::Call;
use crate::http::e2b::shapes::BASE_TEMPLATE;
use crate::state::Freshness;

const DEFAULT_USER: &str = "user";
const MAX_LABEL_CHARS: usize = 200;
/// Adds the user `$1` if the image lacks it. Images differ in their tools for that, and many have none.
const ADD_USER: &str = include_str!("add-user.sh");
/// Runs `$1` in a login shell, which is bash where there is one. A profile must not take the image's own PATH away.
const IN_LOGIN_SHELL: &str = r#"shell=/bin/bash; [ -x $shell ] || shell=/bin/sh
exec $shell -lc 'PATH=$1:$PATH; eval "set --; $2"' $shell "$PATH" "$1""#;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct Steps {
    from_image: Option<String>,
    from_template: Option<TemplateId>,
    from_image_registry: Option<Registry>,
    force: bool,
    steps: Vec<Step>,
    start_cmd: Option<String>,
    ready_cmd: Option<String>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "lowercase", rename_all_fields = "camelCase")]
enum Registry {
    #[serde(rename = "registry")]
    Password {
        username: String,
        password: String,
    },
    Gcp {
        service_account_json: String,
    },
    Aws {},
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Step {
    #[serde(rename = "type")]
    kind: String,
    #[serde(default)]
    args: Vec<String>,
    force: Option<bool>,
    files_hash: Option<Digest>,
    /// These three say how the SDK has uploaded the files.
    #[serde(rename = "forceUpload")]
    _force_upload: Option<IgnoredAny>,
    #[serde(rename = "gzip")]
    _gzip: Option<IgnoredAny>,
    #[serde(rename = "resolveSymlinks")]
    _resolve_symlinks: Option<IgnoredAny>,
}

impl Registry {
    fn into_login(self) -> Result<RegistryLogin, ApiError> {
        match self {
            Self::Password { username, password } => Ok(RegistryLogin::new(username, password)),
            Self::Gcp { service_account_json } => Ok(RegistryLogin::new("_json_key", service_account_json)),
            Self::Aws {} => Err(ApiError::invalid(
                "fromImageRegistry: aws is not supported by sandfleet: pass the username AWS to from_image, \
                 with the password that `aws ecr get-login-password` prints",
            )),
        }
    }
}

fn in_sh(script: &str, argument: &str) -> Vec<String> {
    ["/bin/sh", "-c", script, "sh", argument].map(str::to_owned).into()
}

/// The steps that make `user` the present one. A number needs no account.
fn become_user(user: &str, can_add: bool) -> Vec<BuildAction> {
    let name = user.split(':').next().unwrap_or_default();
    let is_name = name.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_')
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte));
    let add = BuildAction::Run { command: in_sh(ADD_USER, name), user: Some("root".to_owned()) };
    let add = (can_add && is_name && name != "root").then_some(add);
    add.into_iter().chain([BuildAction::User(quote(user))]).collect()
}

/// The upload has just the files that the pattern matched, so all that lies under its plain start is copied.
fn plain_start(pattern: &str) -> String {
    let Some(wildcard) = pattern.find(['*', '?', '[', '{']) else { return pattern.to_owned() };
    format!("./{}", &pattern[..pattern[..wildcard].rfind('/').unwrap_or(0)])
}

impl Step {
    /// `user` is the present one, or None where the base has no other.
    fn actions(&self, user: &mut Option<String>) -> Result<Vec<BuildAction>, String> {
        let given = |place: usize| self.args.get(place).filter(|text| !text.is_empty());
        let action = match (self.kind.to_ascii_uppercase().as_str(), &self.args[..]) {
            ("RUN", [script] | [script, _]) => {
                BuildAction::Run { command: in_sh(IN_LOGIN_SHELL, script), user: given(1).cloned() }
            }
            ("COPY", [source, to, ..]) => {
                let files = CopySource::Files(self.files_hash.ok_or("filesHash is missing")?);
                let mut copy = BuildCopy::new(files, vec![plain_start(source)], quote(to));
                copy.owner = given(2).or(user.as_ref()).map(|owner| quote(owner));
                let mode = given(3).map(|mode| u32::from_str_radix(mode, 8)).transpose();
                copy.mode = mode.map_err(|_| "its mode is not octal: write one such as 0755")?;
                BuildAction::Copy(copy)
            }
            ("ENV" | "ARG", pairs) if !pairs.is_empty() && pairs.len() % 2 == 0 => BuildAction::Env(
                pairs.chunks(2).map(|pair| (pair[0].clone(), quote_but_variables(&pair[1]))).collect(),
            ),
            ("WORKDIR", [path]) => BuildAction::Workdir(quote(path)),
            ("USER", [name]) => {
                let actions = become_user(name, user.is_some());
                *user = user.as_ref().map(|_| name.clone());
                return Ok(actions);
            }
            _ => {
                let (kind, count) = (excerpt(&self.kind), self.args.len());
                return Err(format!(
                    "{kind} with {count} args is not supported: use RUN, COPY, ENV, WORKDIR or USER"
                ));
            }
        };
        Ok(vec![action])
    }

    /// The values of variables are left out, as they may be secrets.
    fn label(&self) -> String {
        let kind = self.kind.to_ascii_uppercase();
        let shown: Vec<_> = match kind.as_str() {
            "ENV" | "ARG" => self.args.iter().step_by(2).map(String::as_str).collect(),
            _ => self.args.iter().take(if kind == "COPY" { 2 } else { 1 }).map(String::as_str).collect(),
        };
        format!("{kind} {}", shown.join(" ")).chars().take(MAX_LABEL_CHARS).collect()
    }
}

fn named(actions: Vec<BuildAction>, name: &str, label: &str, force: bool) -> impl Iterator<Item = BuildStep> {
    actions.into_iter().map(move |action| {
        let mut step = BuildStep::new(action);
        step.name = Some(name.to_owned());
        step.label = Some(label.to_owned());
        step.force = force;
        step
    })
}

impl Steps {
    pub async fn into_plan(self, call: &Call) -> Result<BuildPlan, ApiError> {
        call.may(Method::GET, "templates")?;
        let api = call.api();
        let mut user = Some(DEFAULT_USER.to_owned());
        let mut has_own_user = false;
        let mut startup = None;
        let base = match (self.from_image.filter(|image| !image.is_empty()), self.from_template) {
            (Some(reference), None) => BuildBase::Image {
                reference,
                login: self.from_image_registry.map(Registry::into_login).transpose()?,
            },
            (None, Some(name)) => match api.read(Freshness::Fresh).await?.template(&call.tenant, &name) {
                Ok(template) => {
                    let image = api.image(template.image).await?;
                    has_own_user = image.user.is_some();
                    user = image.user.or(user).filter(|_| !image.is_on_host);
                    startup = image.startup;
                    BuildBase::Template(name)
                }
                Err(_) if name.as_str() == BASE_TEMPLATE => {
                    user = None;
                    BuildBase::Host
                }
                // The build then fails at its base, which the SDKs show at the right line.
                Err(_) => BuildBase::Template(name),
            },
            _ => return Err(ApiError::invalid("send one of fromImage and fromTemplate")),
        };

        let mut steps = Vec::new();
        if user.is_some() && !has_own_user {
            steps.extend(named(become_user(DEFAULT_USER, true), "base", "USER user", false));
        }
        for (number, step) in (1..).zip(&self.steps) {
            let actions =
                step.actions(&mut user).map_err(|why| ApiError::invalid(format!("step {number}: {why}")))?;
            steps.extend(named(actions, &number.to_string(), &step.label(), step.force == Some(true)));
        }
        let mut stage = BuildStage::new(base, steps);
        stage.starts_in_home = true;
        let mut plan = BuildPlan::new(vec![stage]);
        plan.force = self.force;
        let in_shell = |script: Option<String>| {
            script.filter(|script| !script.is_empty()).map(|script| in_sh(IN_LOGIN_SHELL, &script))
        };
        plan.startup = match (in_shell(self.start_cmd), in_shell(self.ready_cmd)) {
            (Some(command), ready) => Some(Startup::new(command, ready.unwrap_or_default())),
            (None, Some(ready)) => {
                let mut startup = startup.unwrap_or_else(|| Startup::new(in_sh(":", ""), Vec::new()));
                startup.ready = ready;
                Some(startup)
            }
            (None, None) => None,
        };
        Ok(plan)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_pattern_is_copied_from_the_folder_before_its_first_wildcard() {
        let starts = ["a/b.txt", "a/b/*.txt", "*.txt", "a/**/c", "a/b{1,2}/c"].map(super::plain_start);
        assert_eq!(starts, ["a/b.txt", "./a/b", "./", "./a", "./a"]);
    }
}

//! The tools, as the model sees them. Their doc comments are written for it.

use rmcp::handler::server::wrapper::Parameters;
use rmcp::model::{Implementation, ServerCapabilities, ServerConfig};
use rmcp::{Json, ServerHandler, tool, tool_handler, tool_router};
use sandfleet_events::Claim;
use tokio_util::sync::CancellationToken;

use super::command::{self, RunArguments, RunResult};
use super::files::{self, ReadArguments, ReadResult, WriteArguments, WriteResult};
use super::sandboxes::{
    self, CreateArguments, ForkArguments, ForkResult, Leases, ListResult, ResumeArguments, SandboxArgument,
    Summary,
};
use crate::client::Client;

const INSTRUCTIONS: &str = "Isolated Linux sandboxes for running code. Call `create`, pass its id as `sandbox` to the \
                            other tools, and `release` it when you are done.";

pub struct Tools {
    pub client: Client,
    pub defaults: Claim,
    pub leases: Leases,
}

/// A failure is the tool's result, and no error of the protocol, so that the model reads it.
fn answer<T>(outcome: anyhow::Result<T>) -> Result<Json<T>, String> {
    outcome.map(Json).map_err(|error| format!("{error:#}"))
}

#[tool_router]
impl Tools {
    /// Start a new sandbox, and give its id once it runs.
    #[tool(annotations(destructive_hint = false, open_world_hint = false))]
    async fn create(
        &self,
        Parameters(arguments): Parameters<CreateArguments>,
        cancelled: CancellationToken,
    ) -> Result<Json<Summary>, String> {
        answer(
            sandboxes::create(&self.client, &self.leases, self.defaults.clone(), arguments, cancelled).await,
        )
    }

    /// Run a shell command in a sandbox, to its end. Files persist between commands, but variables and the working
    /// folder do not. Of a long output you get the start and the end, so send it to a file if you need it all. To
    /// leave a server running, write `nohup COMMAND >log 2>&1 &`.
    #[tool]
    async fn run(
        &self,
        Parameters(arguments): Parameters<RunArguments>,
        cancelled: CancellationToken,
    ) -> Result<Json<RunResult>, String> {
        answer(command::run(&self.client, arguments, cancelled).await)
    }

    /// Read a file of a sandbox, up to 32 KiB at a time.
    #[tool(annotations(read_only_hint = true, open_world_hint = false))]
    async fn read(
        &self,
        Parameters(arguments): Parameters<ReadArguments>,
    ) -> Result<Json<ReadResult>, String> {
        answer(files::read(&self.client, arguments).await)
    }

    /// Write a whole file in a sandbox, and make its folders.
    #[tool(annotations(idempotent_hint = true, open_world_hint = false))]
    async fn write(
        &self,
        Parameters(arguments): Parameters<WriteArguments>,
    ) -> Result<Json<WriteResult>, String> {
        answer(files::write(&self.client, arguments).await)
    }

    /// Start independent copies of a sandbox, as it is now, to try several things from one state.
    #[tool(annotations(destructive_hint = false, open_world_hint = false))]
    async fn fork(
        &self,
        Parameters(arguments): Parameters<ForkArguments>,
    ) -> Result<Json<ForkResult>, String> {
        answer(sandboxes::fork(&self.client, &self.leases, &self.defaults, arguments).await)
    }

    /// Freeze a sandbox and save it, so that it uses no machine and outlasts this session. `resume` continues it.
    #[tool(annotations(destructive_hint = false, idempotent_hint = true, open_world_hint = false))]
    async fn pause(
        &self,
        Parameters(arguments): Parameters<SandboxArgument>,
    ) -> Result<Json<Summary>, String> {
        answer(sandboxes::pause(&self.client, arguments).await)
    }

    /// Continue a paused sandbox.
    #[tool(annotations(destructive_hint = false, idempotent_hint = true, open_world_hint = false))]
    async fn resume(
        &self,
        Parameters(arguments): Parameters<ResumeArguments>,
    ) -> Result<Json<Summary>, String> {
        answer(sandboxes::resume(&self.client, &self.leases, &self.defaults, arguments).await)
    }

    /// End a sandbox, and delete its files.
    #[tool(annotations(idempotent_hint = true, open_world_hint = false))]
    async fn release(
        &self,
        Parameters(arguments): Parameters<SandboxArgument>,
    ) -> Result<Json<Summary>, String> {
        answer(sandboxes::release(&self.client, arguments).await)
    }

    /// List the live sandboxes, and the templates from which one can be created.
    #[tool(annotations(read_only_hint = true, open_world_hint = false))]
    async fn list(&self) -> Result<Json<ListResult>, String> {
        answer(sandboxes::list(&self.client).await)
    }
}

#[tool_handler]
impl ServerHandler for Tools {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("sandfleet", env!("CARGO_PKG_VERSION")))
            .with_instructions(INSTRUCTIONS)
    }
}

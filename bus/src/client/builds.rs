//! The client's calls about builds and tags.

use std::time::Duration;

use sandfleet_events::{
    Build, BuildCache, BuildId, BuildLog, BuildPlan, NewBuild, Page, Template, TemplateId,
};

use super::{Client, ClientError};
use crate::build_verbs::{
    AssignTagsRequest, BuildLogRequest, ListBuildsRequest, NamedBuild, NamedTemplate, StartBuildRequest,
};

/// How long the server may wait for more of a log, or for a cancelled build to end.
const WAIT: Duration = Duration::from_secs(10);

impl Client {
    /// Gives the build at once. Upload the files that it copies first, with `PUT /v1/build-files/{hash}`.
    pub async fn create_build(&self, wanted: &NewBuild) -> Result<Build, ClientError> {
        self.request("create_build", wanted, Duration::ZERO).await
    }

    /// For a build that was created with no plan.
    pub async fn start_build(&self, id: BuildId, plan: BuildPlan) -> Result<Build, ClientError> {
        self.request("start_build", &StartBuildRequest { id, plan }, Duration::ZERO).await
    }

    pub async fn get_build(&self, id: BuildId) -> Result<Build, ClientError> {
        self.request("get_build", &NamedBuild { id }, Duration::ZERO).await
    }

    /// Newest first, and with `name` only those of that template.
    pub async fn list_builds(
        &self,
        name: Option<TemplateId>,
        page_token: Option<String>,
    ) -> Result<Page<Build>, ClientError> {
        self.request("list_builds", &ListBuildsRequest { name, page_size: None, page_token }, Duration::ZERO)
            .await
    }

    /// The entries from `offset` on. While the build goes on, it waits some seconds for one.
    pub async fn build_log(&self, id: BuildId, offset: u64) -> Result<BuildLog, ClientError> {
        self.request("build_log", &BuildLogRequest { id, offset, wait: Some(WAIT) }, WAIT).await
    }

    /// Safe to repeat.
    pub async fn cancel_build(&self, id: BuildId) -> Result<Build, ClientError> {
        self.request("cancel_build", &NamedBuild { id }, WAIT).await
    }

    /// Gives what is left: the uploads that builds under way need.
    pub async fn clear_build_cache(&self) -> Result<BuildCache, ClientError> {
        self.request("clear_build_cache", &serde_json::Map::new(), Duration::ZERO).await
    }

    /// Gives the tenant's template further tags, and then the templates that those name.
    pub async fn assign_tags(
        &self,
        name: &TemplateId,
        tags: Vec<String>,
    ) -> Result<Page<Template>, ClientError> {
        self.request("assign_tags", &AssignTagsRequest { name: name.clone(), tags }, Duration::ZERO).await
    }

    /// One template for each tag of the name.
    pub async fn list_tags(&self, name: &TemplateId) -> Result<Page<Template>, ClientError> {
        self.request("list_tags", &NamedTemplate { name: name.clone() }, Duration::ZERO).await
    }

    /// Deletes the tenant's template `name:tag`, and gives it as it was.
    pub async fn delete_tag(&self, name: &TemplateId) -> Result<Template, ClientError> {
        self.request("delete_tag", &NamedTemplate { name: name.clone() }, Duration::ZERO).await
    }
}

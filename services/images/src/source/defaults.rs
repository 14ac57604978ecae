//! The file in which a root folder declares its service and its size.

use std::io::Read;

use anyhow::Context;
use sandfleet_events::text;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::oci::read_small;

pub(super) const PATH: &str = "etc/sandfleet/template.json";

/// Each stands for the option of `template add` that has its name.
#[derive(Clone, Default, Deserialize)]
pub struct Defaults {
    pub start: Option<String>,
    pub ready: Option<String>,
    #[serde(flatten)]
    pub settings: Map<String, Value>,
}

impl Defaults {
    pub(super) fn read(file: Option<impl Read>) -> anyhow::Result<Self> {
        let Some(file) = file else { return Ok(Self::default()) };
        let reading = || anyhow::Ok(serde_json::from_str(&text::decode(&read_small(file)?)?)?);
        reading().with_context(|| format!("cannot read its /{PATH}"))
    }
}

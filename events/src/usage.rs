//! What was used in a period, by tenant, template or label.

use std::fmt::{self, Write};
use std::ops::Range;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use utoipa::ToSchema;

use crate::encoding::deserialize_from_str;
use crate::growing::growing;
use crate::{ApiError, Labels, Timestamp, excerpt};

/// What the rows of a summary are. It is written `tenant`, `template` or `label.KEY`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum UsageGroup {
    #[default]
    Tenant,
    Template,
    /// The values of the label with this key.
    Label(String),
}

impl FromStr for UsageGroup {
    type Err = ApiError;

    fn from_str(text: &str) -> Result<Self, ApiError> {
        match (text.trim(), text.strip_prefix("label.")) {
            (_, Some(key)) => Labels::new([(key, "")]).map(|_| Self::Label(key.to_owned())),
            ("tenant", _) => Ok(Self::Tenant),
            ("template", _) => Ok(Self::Template),
            _ => Err(ApiError::invalid(format!(
                "{} is nothing that usage goes by: use tenant, template or label.KEY",
                excerpt(text)
            ))),
        }
    }
}

impl fmt::Display for UsageGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tenant => f.write_str("tenant"),
            Self::Template => f.write_str("template"),
            Self::Label(key) => write!(f, "label.{key}"),
        }
    }
}

impl Serialize for UsageGroup {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for UsageGroup {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserialize_from_str(deserializer, "tenant, template or label.KEY")
    }
}

/// Which usage to sum.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct UsageQuery {
    /// With none, all that is known.
    pub from: Option<Timestamp>,
    /// With none, now.
    pub to: Option<Timestamp>,
    pub by: UsageGroup,
}

impl UsageQuery {
    #[doc(hidden)]
    pub fn period(&self) -> Result<Range<Timestamp>, ApiError> {
        let (from, to) = (self.from.unwrap_or_default(), self.to.unwrap_or(Timestamp::MAX));
        if from > to {
            return Err(ApiError::invalid(format!("from: {from} is later than to, {to}: swap them")));
        }
        Ok(from..to)
    }
}

growing! {
    /// Each figure is in seconds, to three decimals.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
    pub struct UsageFigures {
        /// The time that sandboxes were starting or running on a worker.
        pub running_seconds: f64,
        /// That time, multiplied by each sandbox's `cpu_millis`.
        pub cpu_millis_seconds: f64,
        /// That time, multiplied by each sandbox's `memory_mib`.
        pub memory_mib_seconds: f64,
        /// The time that sandboxes were paused, on a worker or hibernated.
        pub paused_seconds: f64,
        /// The sizes of paused sandboxes' checkpoints, and of the tenant's templates and volumes, multiplied by the
        /// time that each was kept.
        pub stored_mib_seconds: f64,
    }
}

impl UsageFigures {
    /// In the order of the fields.
    #[doc(hidden)]
    pub fn columns(&self) -> [f64; 5] {
        [
            self.running_seconds,
            self.cpu_millis_seconds,
            self.memory_mib_seconds,
            self.paused_seconds,
            self.stored_mib_seconds,
        ]
    }
}

growing! {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
    pub struct UsageRow {
        /// The tenant, the template or the label's value. Null stands for all that no other row has.
        pub key: Option<String>,
        #[serde(flatten)]
        pub used: UsageFigures,
    }
}

growing! {
    /// A time of which not every sandbox is known, as between a backup and its restore into another log.
    #[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
    pub struct UsageGap {
        /// Null stands for all that came before `to`.
        pub from: Option<Timestamp>,
        pub to: Timestamp,
    }
}

growing! {
    #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
    pub struct UsageSummary {
        /// In the order of their keys, with null last. What used nothing has no row.
        pub items: Vec<UsageRow>,
        /// Those that the period touches.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        pub gaps: Vec<UsageGap>,
        /// There were more keys than are kept, so some of their usage is in the row whose key is null.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        pub is_abridged: bool,
    }
}

impl UsageSummary {
    #[doc(hidden)]
    pub const COLUMNS: &[&str] = &[
        "key",
        "running_seconds",
        "cpu_millis_seconds",
        "memory_mib_seconds",
        "paused_seconds",
        "stored_mib_seconds",
    ];

    /// As RFC 4180 has it. A key that a spreadsheet would run as a formula gets a `'` in front.
    pub fn to_csv(&self) -> String {
        let mut csv = Self::COLUMNS.join(",") + "\r\n";
        for UsageRow { key, used } in &self.items {
            csv.extend(key.as_deref().map(csv_text));
            for figure in used.columns() {
                write!(csv, ",{figure}").expect("a String takes any write");
            }
            csv += "\r\n";
        }
        csv
    }
}

/// Spreadsheets skip space and control characters before a formula, and some take the full-width signs too. A key that
/// starts with `'` gets another, so that no two keys look alike.
fn csv_text(text: &str) -> String {
    let is_risky =
        |first: char| first.is_whitespace() || first.is_control() || "=+-@'＝＋－＠".contains(first);
    let mark = if text.starts_with(is_risky) { "'" } else { "" };
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte);
    match !text.is_empty() && mark.is_empty() && text.bytes().all(is_plain) {
        true => text.to_owned(),
        false => format!("\"{mark}{}\"", text.replace('"', "\"\"")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_stays_text_in_csv() {
        for (key, cell) in [
            ("web-1", "web-1"),
            ("", r#""""#),
            ("a,\"b\"\n=c", "\"a,\"\"b\"\"\n=c\""),
            ("=1+1", r#""'=1+1""#),
            ("-1", r#""'-1""#),
            ("\t@SUM(A1)", "\"'\t@SUM(A1)\""),
            (" +1", r#""' +1""#),
            ("＝1", r#""'＝1""#),
            ("'=1", r#""''=1""#),
        ] {
            assert_eq!(csv_text(key), cell);
        }
    }

    #[test]
    fn a_figure_has_no_exponent_and_a_null_key_is_an_empty_cell() {
        let used = UsageFigures { running_seconds: 0.001, stored_mib_seconds: 1e18, ..Default::default() };
        let summary = UsageSummary { items: vec![UsageRow { key: None, used }], ..Default::default() };
        assert_eq!(summary.to_csv().lines().nth(1), Some(",0.001,0,0,0,1000000000000000000"));
    }

    #[test]
    fn a_labels_key_may_have_dots() {
        assert_eq!("label.a.b/c".parse(), Ok(UsageGroup::Label("a.b/c".to_owned())));
        for text in ["", "label", "label.", "label.a=b", "pool"] {
            assert!(text.parse::<UsageGroup>().is_err(), "{text}");
        }
    }
}

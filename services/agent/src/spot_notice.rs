//! Asks EC2's metadata service whether the machine is about to be taken away, and drains the worker if it is.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, ensure};
use chrono::{DateTime, Utc};
use reqwest::header::DATE;
use reqwest::{Client, Response, StatusCode, Url, redirect};
use sandfleet_bus::internal::{Reminder, crypto_provider};
use sandfleet_events::Timestamp;
use serde::Deserialize;

use crate::drain::Drainer;

const TOKEN_PATH: &str = "/latest/api/token";
const NOTICE_PATH: &str = "/latest/meta-data/spot/instance-action";
const TOKEN_SECONDS: &str = "21600";
const POLL_INTERVAL: Duration = Duration::from_secs(1);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_ANSWER_BYTES: usize = 4096;
/// How long before the end EC2 gives notice.
const NOTICE_PERIOD: Duration = Duration::from_mins(2);
/// Time for the agent to report the sandboxes that could not leave, while it still can.
const MARGIN: Duration = Duration::from_secs(3);

#[derive(Deserialize)]
struct Notice {
    #[serde(rename = "action")]
    _action: Action,
    #[serde(default)]
    time: String,
}

/// Every one of them takes the machine from under its sandboxes.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Action {
    Terminate,
    Stop,
    Hibernate,
}

/// How long the sandboxes have, or None if `body` is no notice. A time that no notice can name shows a wrong clock.
pub fn read_spot_notice(body: &[u8], now: Timestamp) -> Option<Duration> {
    let notice: Notice = serde_json::from_slice(body).ok()?;
    let left = notice.time.parse::<Timestamp>().ok().filter(|&time| time > now).map(|time| time.since(now));
    Some(left.unwrap_or(NOTICE_PERIOD).min(NOTICE_PERIOD).saturating_sub(MARGIN))
}

/// Returns after the first answer, so that an agent that restarts under notice never offers room.
pub async fn watch_spot_notices(url: Url, drainer: Drainer) -> anyhow::Result<()> {
    ensure!(url.scheme() == "http", "--spot-notice-url: write the metadata service's URL, as http://HOST");
    // reqwest wants one even for plain HTTP. It is no fault if the process has one already.
    let _ = Arc::unwrap_or_clone(crypto_provider()).install_default();
    let client = Client::builder().no_proxy().redirect(redirect::Policy::none()).tls_certs_only([]);
    let client = client.timeout(ANSWER_TIMEOUT).build()?;
    let mut watcher = Watcher { client, url, token: None, drainer, reminder: Reminder::default() };
    if !watcher.drain_if_noticed().await {
        tokio::spawn(async move {
            tokio::time::sleep(POLL_INTERVAL).await;
            while !watcher.drain_if_noticed().await {
                tokio::time::sleep(POLL_INTERVAL).await;
            }
        });
    }
    Ok(())
}

struct Watcher {
    client: Client,
    url: Url,
    /// IMDSv2's. Any failure drops it, which also renews one that has expired.
    token: Option<String>,
    drainer: Drainer,
    reminder: Reminder,
}

impl Watcher {
    async fn drain_if_noticed(&mut self) -> bool {
        let had_token = self.token.is_some();
        match self.ask().await {
            Ok(Some(limit)) => {
                tracing::warn!("a spot notice has come, so the worker drains within {limit:.0?}");
                self.drainer.drain_and_stay(limit);
                return true;
            }
            Ok(None) if self.reminder.clear() => tracing::info!("spot notices can be read again"),
            Err(error) if !had_token => {
                let why = format!("{error:#}");
                if self.reminder.is_due(&why) {
                    tracing::warn!("a spot notice would be missed: {why}. Check --spot-notice-url");
                }
            }
            Ok(None) | Err(_) => {}
        }
        false
    }

    async fn ask(&mut self) -> anyhow::Result<Option<Duration>> {
        let token = match self.token.take() {
            Some(token) => token,
            None => self.new_token().await?,
        };
        let request = self.client.get(self.url.join(NOTICE_PATH)?);
        let answer = request.header("x-aws-ec2-metadata-token", &token).send().await?;
        if answer.status() == StatusCode::NOT_FOUND {
            self.token = Some(token);
            return Ok(None);
        }
        // The service's own clock wrote the notice, and this machine's may be wrong.
        let date = answer.headers().get(DATE).and_then(|date| date.to_str().ok());
        let date = date.and_then(|date| DateTime::parse_from_rfc2822(date).ok());
        let now = date.map_or_else(|| DateTime::<Utc>::from(SystemTime::now()), |date| date.to_utc());
        let limit = read_spot_notice(&body_of(answer).await?, now.into());
        limit.context("the answer is not a spot notice").map(Some)
    }

    async fn new_token(&self) -> anyhow::Result<String> {
        let request = self.client.put(self.url.join(TOKEN_PATH)?).header("content-length", "0");
        let answer = request.header("x-aws-ec2-metadata-token-ttl-seconds", TOKEN_SECONDS).send().await?;
        Ok(String::from_utf8_lossy(&body_of(answer).await?).trim().to_owned())
    }
}

async fn body_of(mut answer: Response) -> anyhow::Result<Vec<u8>> {
    ensure!(answer.status() == StatusCode::OK, "{} answers {}", answer.url(), answer.status());
    let mut body = Vec::new();
    while let Some(chunk) = answer.chunk().await? {
        body.extend_from_slice(&chunk);
        ensure!(body.len() <= MAX_ANSWER_BYTES, "{} answers with too much", answer.url());
    }
    Ok(body)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_notice_gives_its_time_unless_that_cannot_be_and_nothing_else_is_a_notice() {
        let seconds = |body: &str| {
            read_spot_notice(body.as_bytes(), "2030-01-01T12:00:00Z".parse().unwrap())
                .map(|left| left.as_secs())
        };
        let at = |time: &str| seconds(&format!(r#"{{"action": "terminate", "time": "2030-01-01T{time}Z"}}"#));
        let times = ["12:01:00", "12:00:01", "11:00:00", "13:00:00", "soon"];
        assert_eq!(times.map(at), [57, 0, 117, 117, 117].map(Some));
        assert_eq!(["", "<html>", "{}", r#"{"action": "none"}"#].map(seconds), [None; 4]);
    }
}

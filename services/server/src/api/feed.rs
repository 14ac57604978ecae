//! Follows events: from memory while the follower keeps up, and from the log when it does not.

use std::sync::Arc;

use futures::TryStreamExt;
use sandfleet_bus::internal::{BusError, LogEntry};
use sandfleet_events::frame::Frame;
use sandfleet_events::{ApiError, FeedFilter, FeedItem, TokenId};
use tokio::sync::mpsc;

use super::{Api, Freshness, MAX_FEEDS};

struct Follower {
    api: Arc<Api>,
    /// The feed ends with it.
    token: TokenId,
    filter: FeedFilter,
    /// Events up to this one are an earlier tenant's.
    hidden: u64,
    /// The index of the last event that was sent or filtered out.
    cursor: u64,
    batches: mpsc::Sender<Vec<FeedItem>>,
}

impl Api {
    /// Events after index `after`, or from now. Unless `follow` is set, they end with the log's present end.
    /// The second channel gives an error if the feed broke.
    pub async fn feed(
        self: &Arc<Self>,
        token: TokenId,
        after: Option<u64>,
        filter: FeedFilter,
        follow: bool,
        freshness: Freshness,
    ) -> Result<(mpsc::Receiver<Vec<FeedItem>>, tokio::task::JoinHandle<Result<(), BusError>>), ApiError>
    {
        let pass = Arc::clone(&self.feeds).try_acquire_owned();
        let pass = pass.map_err(|_| {
            ApiError::overloaded(format!("{MAX_FEEDS} feeds are open: close one, and try again"))
        })?;
        let last = self.read(freshness).await?.position().head.index;
        let hidden = self.view.token(&token).map_or(0, |token| self.view.hidden_through(&token));
        let cursor = after.unwrap_or(last);
        if cursor > last {
            return Err(ApiError::invalid(format!(
                "from: {cursor} is past the last event: use at most {last}"
            )));
        }
        if (1..last).contains(&cursor) {
            self.link()?.log.check_kept(cursor).await?;
        }
        let (batches, received) = mpsc::channel(1);
        let (hung_up, follower) =
            (batches.clone(), Follower { api: Arc::clone(self), token, filter, hidden, cursor, batches });
        let following = tokio::spawn(async move {
            let _pass = pass;
            tokio::select! {
                outcome = follower.run(follow) => outcome,
                () = hung_up.closed() => Ok(()),
            }
        });
        Ok((received, following))
    }
}

impl Follower {
    async fn run(mut self, follow: bool) -> Result<(), BusError> {
        loop {
            // Subscribing first leaves no gap between what the log has and what comes live.
            let mut live = self.api.view.subscribe();
            self.catch_up().await?;
            if !follow {
                return Ok(());
            }
            while let Ok(frame) = live.recv().await {
                self.send(&frame).await?;
            }
        }
    }

    async fn catch_up(&mut self) -> Result<(), BusError> {
        let end = self.api.view.position();
        if self.cursor >= end.head.index {
            return Ok(());
        }
        let log = &self.api.link().map_err(BusError::while_doing("read the log"))?.log;
        let mut entries = log.read_after(log.seek(self.cursor, end.sequence).await?).await?;
        while self.cursor < end.head.index {
            match entries.try_next().await? {
                Some(LogEntry { frame: Ok(frame), .. }) => self.send(&frame).await?,
                // The view has read this far, so what is no frame is no part of the chain.
                Some(_) => {}
                None => return Err(BusError::Unavailable("NATS stopped sending the log".to_owned())),
            }
        }
        Ok(())
    }

    async fn send(&mut self, frame: &Frame) -> Result<(), BusError> {
        self.api.valid_token(&self.token).map_err(BusError::while_doing("go on"))?;
        if (1..frame.first_index - 1).contains(&self.cursor) {
            return Err(BusError::Unavailable("the feed has fallen behind what the log keeps".to_owned()));
        }
        let mut items = self.filter.select(frame, &mut self.cursor);
        items.retain(|item| item.index > self.hidden);
        if !items.is_empty() {
            let _ = self.batches.send(items).await;
        }
        Ok(())
    }
}

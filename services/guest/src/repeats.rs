//! Answers a call that comes again with the same id as it was answered the first time, and does nothing twice.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::StatusCode;
use tokio::sync::SetOnce;

use crate::answer::{Answer, JSON_TYPE, typed, whole, with_status};

const MAX_CALLS: usize = 4096;
const MAX_ANSWER_BYTES: usize = 2 << 20;

type Kept = Rc<SetOnce<(StatusCode, Bytes)>>;

/// The latest calls by id, newest first.
#[derive(Default)]
pub(crate) struct Repeats(RefCell<VecDeque<(String, Kept)>>);

impl Repeats {
    /// `work` gives JSON. The work is a task of its own, so a caller that hangs up cannot leave it half done.
    pub async fn once(&self, id: String, work: impl Future<Output = Answer> + 'static) -> Answer {
        let known = self.0.borrow().iter().find(|(known, _)| *known == id).map(|(_, kept)| Rc::clone(kept));
        let kept = known.unwrap_or_else(|| {
            let kept = Kept::default();
            self.remember(id, Rc::clone(&kept));
            let answer = Rc::clone(&kept);
            tokio::task::spawn_local(async move {
                let (head, body) = work.await.into_parts();
                let body = body.collect().await.map(|body| body.to_bytes()).unwrap_or_default();
                let _ = answer.set((head.status, body));
            });
            kept
        });
        let (status, body) = kept.wait().await.clone();
        with_status(status, typed(JSON_TYPE, whole(body)))
    }

    pub fn forget(&self) {
        self.0.take();
    }

    fn remember(&self, id: String, kept: Kept) {
        let (mut calls, mut bytes, mut count) = (self.0.borrow_mut(), 0, 0);
        calls.push_front((id, kept));
        // A call that is under way stays, however old it is.
        calls.retain(|(_, kept)| {
            kept.get().is_none_or(|(_, body)| {
                let fits = count < MAX_CALLS && bytes < MAX_ANSWER_BYTES;
                count += 1;
                bytes += body.len();
                fits
            })
        });
    }
}

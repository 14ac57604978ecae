//! The room that this server may give to each open part.
//!
//! A part's size is not known beforehand, and its chunks reach any server. So each server has the leader reserve room
//! as they come, in steps that grow with the part.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use sandfleet_events::{ApiError, ErrorCode, PartId};

use super::access::{OpenPart, open_part};
use crate::state::{Api, Reservation};

/// The most that a server reserves ahead for one part.
const MAX_STEP_BYTES: u64 = 32 << 20;

#[derive(Default)]
struct Balance {
    spent: u64,
    reserved: u64,
}

#[derive(Default)]
pub(super) struct Credit(Mutex<HashMap<PartId, Arc<tokio::sync::Mutex<Balance>>>>);

impl Credit {
    fn balance(&self, api: &Api, part: PartId) -> Arc<tokio::sync::Mutex<Balance>> {
        let mut balances = self.0.lock().expect("nothing panics under this lock");
        if !balances.contains_key(&part) {
            balances.retain(|&part, _| open_part(&api.view, part).is_some());
        }
        Arc::clone(balances.entry(part).or_default())
    }

    /// A refusal has the code `quota`.
    pub async fn spend(&self, api: &Api, part: &OpenPart, bytes: u64) -> Result<(), ApiError> {
        let balance = self.balance(api, part.id);
        let mut balance = balance.lock().await;
        let needed = balance.spent + bytes;
        if needed > balance.reserved {
            let reserve = |bytes| {
                let reservation = Reservation {
                    tenant: part.sandbox.key.tenant.clone(),
                    bytes,
                    is_exempt: part.is_exempt,
                    is_in_nats: api.bucket_for_uploads().is_none(),
                };
                async move { api.reserve_for_part(part.id, reservation).await.map(|()| bytes) }
            };
            let ahead = (balance.spent / 2).min(MAX_STEP_BYTES);
            balance.reserved = match reserve(needed + ahead).await {
                Err(refusal) if refusal.code == ErrorCode::Quota && ahead > 0 => reserve(needed).await?,
                outcome => outcome?,
            };
        }
        balance.spent = needed;
        Ok(())
    }
}

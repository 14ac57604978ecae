//! What clients ask of a leader.

use std::fmt::Debug;

use sandfleet_events::{
    ApiError, Approval, Claim, SandboxKey, Template, TemplateKey, TenantId, Token, TokenId, WorkerId,
};
use sandfleet_model::{Changes, LeaseChange, Operation, Receipt};
use tokio::sync::mpsc;

#[derive(Clone, Debug)]
pub enum Request {
    Claim(Claim),
    /// A claim on the work queue.
    Queue(Claim),
    Release(SandboxKey),
    Change(SandboxKey, LeaseChange),
    Move(SandboxKey, Option<WorkerId>),
    Egress(SandboxKey, sandfleet_events::Egress),
    Operate(WorkerId, Operation),
    Save(Template),
    Schedule(Changes),
    Roll,
    CreateToken(Token),
    Revoke(TokenId),
    DeleteTemplate(TemplateKey),
    DeleteTenant(TenantId),
    Approve(Approval),
}

pub type Answer = Result<Option<Receipt>, ApiError>;

#[derive(Clone)]
pub struct Call {
    pub request: Request,
    pub token: Option<Token>,
    pub answers: mpsc::UnboundedSender<Answer>,
}

/// A channel shows its address, which differs from run to run.
impl std::fmt::Debug for Call {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.request.fmt(f)
    }
}

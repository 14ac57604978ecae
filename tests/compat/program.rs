//! A program against the Rust API of the first release. The check is that it compiles: add to it, and change nothing.

#![allow(dead_code, unused_imports)]

use futures::TryStreamExt;
use sandfleet_bus::{Client, ClientError, Security};
use sandfleet_events::agent::{
    Cause, EpochBump, Heartbeat, LEASE_GRACE, Order, Orders, PAUSE_GRACE, Report, ReportedState, Reports,
    Roster, RosterEntry, Target, roster_digest,
};
use sandfleet_events::executor::{Action, Decision, Inventory, Machine, MachineState};
use sandfleet_events::{
    AddressRange, Algorithm, ApiError, AutopilotSettings, Binding, Claim, Class, Creation, Cursor, Deletion,
    Digest, Drain, Driver, Egress, Encoding, Env, Epoch, ErrorBody, ErrorCode, Exec, ExecResult,
    ExpanderKind, FeedFilter, FeedItem, Fork, Forked, Forks, Group, GroupId, Health, IMAGES_LABEL, Image,
    InstanceId, IssuedToken, Join, Labels, Layer, Logs, MAX_MESSAGE_BYTES, MAX_PAGE_SIZE, MAX_REGIONS,
    MergedPage, Network, NewSnapshot, NewToken, NewWorker, OUTBOUND_LABEL, OnDeadline, Owner, Page, Peer,
    PeerKind, Pin, Plan, PlannedMachine, Pool, PoolId, PoolSettings, Preemption, RaftConfiguration, Reason,
    Region, RegionId, RegionResult, RegionResults, ReleasedCount, Renewal, RequestId, Resources, Restored,
    Role, Sandbox, SandboxId, SandboxQuery, SandboxSpec, SandboxState, SandboxStatus, SandboxUsage,
    SchedulerSettings, ServerId, ServerStatus, Standing, StoredBlob, Template, TemplateChanges, TemplateId,
    TemplateKey, TemplateSettings, Tenant, TenantId, TenantLimits, Timestamp, Token, TokenId, Uid, UidGuard,
    Usage, Versioned, Wait, WarmPool, WarmShare, WarmStock, Worker, WorkerId, WorkerState, WorkerStatus,
    WorkerUpdate, e2b_key_of, secret_in_e2b_key, tolerantly,
};

async fn client(url: &str, id: &SandboxId) -> Result<(), ClientError> {
    let mut security = Security::default();
    (security.ca_file, security.allow_plaintext) = (Some("ca.pem".into()), false);
    let _: Client = Client::connect_with(url, "eu".parse()?, security).await?;
    let client = Client::connect(url, RegionId::default()).await?.as_tenant(TenantId::default());

    let mut claim = Claim::default();
    (claim.id, claim.cpu_millis, claim.wait) = (Some(id.clone()), Some(1000u32), Some(Wait::Placed));
    (claim.labels, claim.env) =
        (Some(Labels::new([("job", "7")])?), Some(Env::from_iter([("KEY", "value")])));
    claim.egress = Some(Egress::new(vec!["203.0.113.0/24".parse()?], Vec::new()));
    client.enqueue(claim.clone()).await?;
    let Sandbox { spec, status: SandboxStatus { state, deadline, .. }, .. } = client.claim(claim).await?;
    let _: (Resources, bool, Option<&str>) = (spec.size(), state.is_live(), spec.labels.get("job"));
    let _: [Sandbox; 5] = [
        client.get(id).await?,
        client.renew(id, Renewal::new(Some(60), deadline)).await?,
        client.pause(id).await?,
        client.resume(id, Renewal::default()).await?,
        client.release(id).await?,
    ];
    let _: Vec<Sandbox> = client.list(&SandboxQuery::default()).await?.items;
    let _: (i32, String) =
        (client.exec(id, Exec::new(["true"])).await?.exit_code, client.logs(id).await?.output);

    let mut filter = FeedFilter::default();
    filter.allow_kind("SandboxBound")?;
    match client.events(0, filter).await?.try_next().await {
        Ok(item) => drop::<Option<(u64, String)>>(item.map(|item| (item.index, item.kind))),
        Err(ClientError::Api(ApiError { code: ErrorCode::Forbidden, .. }) | ClientError::Transport(_)) => {}
        Err(other) => return Err(other),
    }
    Ok(())
}

fn agent(worker: WorkerId, message: &[u8]) -> Result<Vec<u8>, ApiError> {
    let Orders { instance, orders, .. } = tolerantly(|| Encoding::of(message).decode(message))?;
    let mut reports = Reports::new(instance.clone(), Epoch::from(1), Vec::new());
    for order in orders {
        match order {
            Order::Start { target, .. } | Order::Renew(target) => {
                reports.reports.push(Report::new(
                    target.id,
                    target.uid,
                    target.version,
                    ReportedState::Running,
                ));
            }
            Order::Roster { nonce, expected, .. } => {
                let entry = |uid: Uid| RosterEntry::new(uid.into(), uid, 1);
                reports.roster = Some(Roster::new(nonce, expected.into_iter().map(entry).collect()));
            }
            Order::Epoch { epoch, .. } => reports.epoch = epoch,
            _ => {}
        }
    }
    let mut beat =
        Heartbeat::new(worker.clone(), instance.clone(), reports.epoch, Resources::new(1000, 1024, 2));
    (beat.roster_digest, beat.warm) = (Some(roster_digest([(Uid(1), 1)])), Some(WarmStock::default()));
    let join = Join::new(worker.clone(), instance.clone(), Uid(1), Digest::of_token("a secret"));
    Ok(Encoding::Json.encode(&(join, EpochBump::new(worker, instance, beat.epoch.next()), beat, reports)))
}

fn executor(decision: Decision) -> Inventory {
    let Action::ScaleOut { group, machines, .. } = decision.action else { return Inventory::default() };
    Inventory::new(
        machines.into_iter().map(|id| Machine::new(id, group.clone(), MachineState::Booting)).collect(),
    )
}

fn requests(worker: WorkerId) -> (NewWorker, NewToken, NewSnapshot, Fork, Group, Layer) {
    (
        NewWorker::new(worker),
        NewToken::new(Role::Viewer),
        NewSnapshot::new(None),
        Fork::new(Some(2), None),
        Group::new(Resources::MAX),
        Layer::new(Digest::of(&[b"a layer"]), 7),
    )
}

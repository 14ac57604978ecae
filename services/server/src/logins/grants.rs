//! Which account each role has on NATS, and which subjects. The accounts are those of `deploy/nats-accounts.conf`.

use sandfleet_bus::internal::{SHARED_API, StreamKind, Subjects, executor_consumer, inbox_of};
use sandfleet_events::{Role, Timestamp, Token};

pub(super) struct Grant {
    pub account: &'static str,
    /// Never empty, which NATS would take to allow everything.
    pub publish: Vec<String>,
    pub subscribe: Vec<String>,
    pub expires_at: Option<Timestamp>,
}

impl Grant {
    /// None for a role that has no business on the bus. An auditor also reads the copies of `other_regions`.
    pub fn of(token: &Token, subjects: &Subjects, other_regions: &[Subjects]) -> Option<Self> {
        let (account, publish, mut subscribe) = match token.role {
            Role::Join => ("AGENTS", vec![subjects.join(&token.id)], Vec::new()),
            Role::Agent => {
                let worker = token.worker.as_ref()?;
                let publish = vec![
                    subjects.heartbeats(worker),
                    subjects.epochs(worker),
                    subjects.reports(worker),
                    subjects.tunnel_to_server(worker, "*"),
                    subjects.pieces(worker),
                    subjects.leader(),
                ];
                ("AGENTS", publish, vec![subjects.orders(worker), subjects.tunnel_to_agent(worker, "*", "*")])
            }
            Role::Tenant => {
                let tenant = token.tenant.as_ref()?;
                ("TENANTS", vec![subjects.api(tenant, "*"), subjects.claims(tenant)], Vec::new())
            }
            Role::Executor => {
                let pool = token.pool.as_ref()?;
                let consumer =
                    format!("{}.{}", StreamKind::Decisions.name(subjects), executor_consumer(pool));
                let publish = vec![
                    subjects.machines(pool),
                    subjects.executors(pool),
                    format!("{SHARED_API}.CONSUMER.INFO.{consumer}"),
                    format!("{SHARED_API}.CONSUMER.MSG.NEXT.{consumer}"),
                    format!("$JS.ACK.{consumer}.>"),
                    format!("$JS.ACK.*.*.{consumer}.>"),
                ];
                ("EXECUTORS", publish, vec![subjects.decisions(pool, "*"), subjects.decisions(pool, ">")])
            }
            Role::Auditor => {
                let streams = other_regions.iter().chain([subjects]).flat_map(|subjects| {
                    [StreamKind::Log, StreamKind::Snapshots].map(|stream| stream.name(subjects))
                });
                let calls =
                    |stream| ["INFO", "MSG.GET"].map(|call| format!("{SHARED_API}.STREAM.{call}.{stream}"));
                let archives = other_regions.iter().chain([subjects]).map(Subjects::archive);
                ("AUDITORS", streams.flat_map(calls).chain(archives).collect(), Vec::new())
            }
            _ => return None,
        };
        subscribe.push(format!("{}.>", inbox_of(&token.id)));
        Some(Self { account, publish, subscribe, expires_at: token.expires_at })
    }
}

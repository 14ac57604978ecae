//! Whether there is room for an upload, or for more of a checkpoint. The leader counts every blob and every named part,
//! and all that is under way.

use sandfleet_events::{ApiError, ErrorCode, JobId, PartId, ServerId, TenantId, UploadJob};

use crate::errors::try_again;
use crate::state::{Api, Catalog, Reservation};

/// What is to be stored.
struct Demand<'a> {
    bytes: u64,
    /// Whose limit applies.
    tenant: Option<&'a TenantId>,
    is_in_nats: bool,
    upload: Option<&'a UploadJob>,
}

/// The bytes that count against each limit.
#[derive(Default)]
struct Usage {
    all: u64,
    of_tenant: u64,
}

struct Limit {
    /// What takes the room.
    subject: String,
    taken: u64,
    bytes: u64,
    fix: &'static str,
}

const OF_REGION: &str = "the region's images and checkpoints";

fn mib(bytes: u64) -> u64 {
    bytes.div_ceil(1 << 20)
}

impl Api {
    fn usage_beside(&self, catalog: &Catalog, demand: &Demand<'_>) -> Usage {
        let mut usage = Usage::default();
        let mut add = |bytes: u64, tenant: Option<&TenantId>| {
            usage.all += bytes;
            if tenant == demand.tenant {
                usage.of_tenant += bytes;
            }
        };
        // The upload replaces a blob of its own digest, so a full store can still be mended and copied.
        let replaced = demand.upload.map(|new| new.blob);
        for seal in catalog.seals.values().filter(|seal| Some(seal.upload.digest) != replaced) {
            let is_only_pinned = self.blobs.memory().only_pinned.contains(&seal.upload.digest);
            add(seal.bytes, seal.tenant.as_ref().filter(|_| !is_only_pinned));
        }
        let jobs = self.jobs();
        for upload in
            jobs.uploads.values().filter(|upload| Some(upload.job.id) != demand.upload.map(|new| new.id))
        {
            add(upload.job.bytes, upload.job.tenant.as_ref());
        }
        // The reservations come before the named parts, so that a save that ends meanwhile counts twice, and not never.
        let mut memory = self.blobs.memory();
        memory.reservations.retain(|&part, _| {
            self.view.open_save(part).is_some() || jobs.snapshots.contains_key(&JobId::from(part.plain()))
        });
        for reservation in memory.reservations.values().flat_map(|by_server| by_server.values()) {
            add(reservation.bytes, Some(&reservation.tenant));
        }
        Usage {
            all: usage.all.saturating_add(self.view.total_checkpoint_bytes()),
            of_tenant: usage
                .of_tenant
                .saturating_add(demand.tenant.map_or(0, |id| self.view.checkpoint_bytes(id))),
        }
    }

    /// None while NATS's limit is not known.
    async fn limit_of_nats(&self, own_upload: Option<JobId>) -> Result<Option<Limit>, ApiError> {
        if self.store.fill().is_none() {
            let _ = self.measure_store(true).await;
        }
        let Some(store) = self.store.fill() else { return Ok(None) };
        // What an upload has stored so far counts twice, and not never.
        let jobs = self.jobs();
        let others = jobs
            .uploads
            .values()
            .filter(|other| other.job.bucket.is_none() && Some(other.job.id) != own_upload);
        let promised: u64 = others.map(|other| other.job.bytes).sum();
        Ok(Some(Limit {
            subject: OF_REGION.to_owned(),
            taken: promised + self.link()?.bulk.blob_bytes().await.map_err(try_again)?,
            // The other half is the log's.
            bytes: store.limit / 2,
            fix: "give NATS more disk, of which images get half, or use S3",
        }))
    }

    fn check_limits(&self, limits: &[Limit], more_bytes: u64) -> Result<(), ApiError> {
        let passed = limits.iter().find(|limit| limit.taken.saturating_add(more_bytes) > limit.bytes);
        let Some(Limit { subject, taken, bytes, fix }) = passed else { return Ok(()) };
        let pins = match self.blobs.memory().has_pins && subject.ends_with(OF_REGION) {
            true => ". Backups with no blobs also keep what they name, for images.keep_pinned",
            false => "",
        };
        let message = format!(
            "there is no room for {} MiB more: {subject} take {} of {} MiB. \
             Release paused sandboxes, or delete templates and wait {}, or {fix}{pins}",
            mib(more_bytes),
            mib(*taken),
            bytes >> 20,
            humantime::format_duration(self.blobs.config()?.limits.keep_unused)
        );
        Err(ApiError::new(ErrorCode::Quota, message))
    }

    async fn check_demand(&self, catalog: &Catalog, demand: Demand<'_>) -> Result<(), ApiError> {
        let settings = &self.blobs.config()?.limits;
        let usage = self.usage_beside(catalog, &demand);
        let mut limits = vec![Limit {
            subject: OF_REGION.to_owned(),
            taken: usage.all,
            bytes: settings.max_mib(!demand.is_in_nats) << 20,
            fix: "raise images.max_mib",
        }];
        if demand.is_in_nats {
            limits.extend(self.limit_of_nats(demand.upload.map(|job| job.id)).await?);
            // The lower of the two is the one to raise first.
            limits.sort_by_key(|limit| limit.bytes);
        }
        if let Some(tenant) = demand.tenant {
            // What tenants ask for must not leave a drain with nowhere to save their neighbours.
            for limit in &mut limits {
                limit.bytes = limit.bytes / 4 * 3;
                limit.subject = format!("beside the quarter that is kept for moves, {}", limit.subject);
            }
            let own_mib =
                self.view.tenant(tenant).ok().and_then(|tenant| tenant.limits.settings.max_stored_mib);
            limits.push(Limit {
                subject: format!("the snapshots and checkpoints of tenant {tenant}"),
                taken: usage.of_tenant,
                bytes: own_mib.unwrap_or(settings.max_tenant_mib(!demand.is_in_nats)).saturating_mul(1 << 20),
                fix: match own_mib {
                    Some(_) => "have the tenant's max_stored_mib raised",
                    None => "have images.max_tenant_mib raised",
                },
            });
        }
        self.check_limits(&limits, demand.bytes)
    }

    pub(super) async fn check_room(&self, catalog: &Catalog, job: &UploadJob) -> Result<(), ApiError> {
        let is_in_nats = job.bucket.is_none();
        let demand = Demand { bytes: job.bytes, tenant: job.tenant.as_ref(), is_in_nats, upload: Some(job) };
        self.check_demand(catalog, demand).await
    }

    /// For a part that is copied or restored, and so counts against the other limits already. Any server may ask.
    pub async fn check_room_in_nats(&self, bytes: u64) -> Result<(), ApiError> {
        self.check_limits(self.limit_of_nats(None).await?.as_slice(), bytes)
    }

    /// A reservation is a total, so a repeat changes nothing, and a new leader learns it with the next.
    pub(super) async fn reserve(
        &self,
        part: PartId,
        server: ServerId,
        wanted: Reservation,
    ) -> Result<(), ApiError> {
        let mut catalog = self.blobs.catalog.lock().await;
        if !self.is_current(&catalog) {
            self.refresh_catalog(&mut catalog).await?;
        }
        let held = self.blobs.memory().reservations.get(&part).and_then(|all| Some(all.get(&server)?.bytes));
        let Some(bytes) = wanted.bytes.checked_sub(held.unwrap_or(0)).filter(|&bytes| bytes > 0) else {
            return Ok(());
        };
        let tenant = Some(&wanted.tenant).filter(|_| !wanted.is_exempt);
        self.check_demand(&catalog, Demand { bytes, tenant, is_in_nats: wanted.is_in_nats, upload: None })
            .await?;
        self.blobs.memory().reservations.entry(part).or_default().insert(server, wanted);
        Ok(())
    }
}

//! Whether there is room for an upload. The leader counts every blob, and every upload that is under way.

use sandfleet_events::{ApiError, ErrorCode, TenantId, UploadJob};

use crate::errors::try_again;
use crate::state::{Api, Catalog};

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

fn mib(bytes: u64) -> u64 {
    bytes.div_ceil(1 << 20)
}

impl Api {
    fn usage_beside(&self, catalog: &Catalog, new: &UploadJob) -> Usage {
        let mut usage = Usage::default();
        let mut add = |bytes: u64, tenant: Option<&TenantId>| {
            usage.all += bytes;
            if tenant == new.tenant.as_ref() {
                usage.of_tenant += bytes;
            }
        };
        // The upload replaces a blob of its own digest, so a full store can still be mended and copied.
        for seal in catalog.seals.values().filter(|seal| seal.upload.digest != new.blob) {
            add(seal.bytes, seal.tenant.as_ref());
        }
        for upload in self.jobs().uploads.values().filter(|upload| upload.job.id != new.id) {
            add(upload.job.bytes, upload.job.tenant.as_ref());
        }
        usage
    }

    pub(super) async fn check_room(&self, catalog: &Catalog, job: &UploadJob) -> Result<(), ApiError> {
        let settings = &self.blobs.config()?.limits;
        let usage = self.usage_beside(catalog, job);
        let mut limits = vec![Limit {
            subject: "the region's images".to_owned(),
            taken: usage.all,
            bytes: settings.max_mib << 20,
            fix: "raise images.max_mib",
        }];
        if job.bucket.is_none() && self.store.fill().is_none() {
            let _ = self.measure_store(true).await;
        }
        if let Some(store) = self.store.fill().filter(|_| job.bucket.is_none()) {
            // What an upload has stored so far counts twice, and not never.
            let jobs = self.jobs();
            let others =
                jobs.uploads.values().filter(|other| other.job.bucket.is_none() && other.job.id != job.id);
            let promised: u64 = others.map(|other| other.job.bytes).sum();
            limits.push(Limit {
                subject: "the region's images".to_owned(),
                taken: promised + self.link()?.bulk.blob_bytes().await.map_err(try_again)?,
                // The other half is the log's.
                bytes: store.limit / 2,
                fix: "give NATS more disk, of which images get half",
            });
            // The lower of the two is the one to raise first.
            limits.sort_by_key(|limit| limit.bytes);
        }
        limits.extend(job.tenant.as_ref().map(|tenant| Limit {
            subject: format!("the snapshots of tenant {tenant}"),
            taken: usage.of_tenant,
            bytes: settings.max_tenant_mib << 20,
            fix: "have images.max_tenant_mib raised",
        }));
        let passed = limits.iter().find(|limit| limit.taken.saturating_add(job.bytes) > limit.bytes);
        let Some(Limit { subject, taken, bytes, fix }) = passed else { return Ok(()) };
        let message = format!(
            "there is no room for {} MiB more: {subject} take {} of {} MiB. Delete templates and wait {}, or {fix}",
            mib(job.bytes),
            mib(*taken),
            bytes >> 20,
            humantime::format_duration(settings.keep_unused)
        );
        Err(ApiError::new(ErrorCode::Quota, message))
    }
}

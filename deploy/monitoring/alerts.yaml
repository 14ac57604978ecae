# Alerts for Prometheus. `promtool test rules alerts-test.yaml` tests them.
groups:
  - name: sandfleet
    rules:
      - alert: SandfleetNoLeader
        expr: 'max by (region) (sandfleet_server_is_leader) == 0'
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: 'No server leads region {{ $labels.region }}, so it takes no claims.'
          description: 'Run `sandfleet operator raft list-peers --stale`, and read the servers'' logs.'
      - alert: SandfleetTargetDown
        expr: 'up{job=~"sandfleet-(server|executor)"} == 0'
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.job }} at {{ $labels.instance }} cannot be scraped.'
          description: 'Check that it runs, and that the token of the scrape has not been revoked.'
      - alert: SandfleetClusterUnhealthy
        expr: 'max by (region) (sandfleet_cluster_healthy) == 0'
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'A NATS node or a server of region {{ $labels.region }} is down or behind.'
          description: 'Run `sandfleet operator autopilot health`.'
      - alert: SandfleetFrequentElections
        expr: 'max by (region) (delta(sandfleet_log_term[15m])) > 5'
        labels: {severity: warning}
        annotations:
          summary: 'Region {{ $labels.region }} keeps changing its leader.'
          description: 'Each server''s log says why its term ended.'
      - alert: SandfleetSlowCommits
        expr: >-
          histogram_quantile(0.99, sum by (region, le) (rate(sandfleet_commit_duration_seconds_bucket[5m]))) >
          0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 'Commits in region {{ $labels.region }} take over 250 ms.'
          description: 'Look at the disks of the NATS nodes, and at the network between them.'
      - alert: SandfleetStoreFilling
        expr: 'max by (region) (sandfleet_store_used_bytes / sandfleet_store_limit_bytes) > 0.55'
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: 'NATS''s store in region {{ $labels.region }} is over 55% full. At 70% the oldest history is trimmed.'
          description: 'Run `sandfleet audit export` if you need that history, or give NATS more disk.'
      - alert: SandfleetStoreInReserve
        expr: 'max by (region) (sandfleet_store_used_bytes / sandfleet_store_limit_bytes) > 0.79'
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: 'Only the reserve is left of NATS''s store in region {{ $labels.region }}, so claims are refused.'
          description: 'Run `sandfleet operator store show`, and give NATS more disk.'
      - alert: SandfleetArchiveFailing
        expr: 'max by (region) (sandfleet_archive_failing) == 1'
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'The log of region {{ $labels.region }} cannot be archived, so its newest part is not trimmed.'
          description: 'Run `sandfleet operator store show` for the cause, and mend S3 before the store fills.'
      - alert: SandfleetOverloaded
        expr: >-
          sum by (region) (rate(sandfleet_claims_total{outcome="overloaded"}[5m])) / sum by (region)
          (rate(sandfleet_claims_total[5m])) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'Region {{ $labels.region }} turns away over 1% of claims as overloaded.'
          description: 'Add workers if the queue is full. Otherwise spread the load over more regions.'
      - alert: SandfleetClaimsWait
        expr: 'max by (region, pool) (sandfleet_oldest_waiting_claim_seconds) > 300'
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: 'A claim in pool {{ $labels.pool }} of region {{ $labels.region }} has waited over 5 minutes.'
          description: '`sandfleet sandbox list --state pending` says why.'
      - alert: SandfleetPlacementPaused
        expr: 'max by (region) (sandfleet_placement_paused) == 1'
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: 'Placement in region {{ $labels.region }} is still paused.'
          description: 'Run `sandfleet operator scheduler set pause_placement=false`.'
      - alert: SandfleetFleetTooSmall
        expr: >-
          max by (region, pool) (sandfleet_machines_desired) > max by (region, pool)
          (sandfleet_machines{standing="serving"})
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: 'Pool {{ $labels.pool }} of region {{ $labels.region }} has fewer machines than it wants.'
          description: 'Run `sandfleet pool plan`, and read the executor''s log.'
      - alert: SandfleetExecutorSilent
        expr: >-
          max by (region, pool) (sandfleet_inventory_age_seconds) > 300 and on (region, pool) sum by (region,
          pool) (sandfleet_machines) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: 'The executor of pool {{ $labels.pool }} in region {{ $labels.region }} has stopped reporting.'
          description: 'Until it reports, no machine that has run is removed.'
      - alert: SandfleetProviderFails
        expr: 'sum by (region, pool, call) (increase(sandfleet_executor_failed_calls_total[15m])) > 3'
        labels: {severity: warning}
        annotations:
          summary: 'The provider of pool {{ $labels.pool }} in region {{ $labels.region }} fails to {{ $labels.call }} machines.'
          description: 'The executor''s log has what the provider said.'
      - alert: SandfleetWorkersNotReady
        expr: >-
          sum by (region, pool) (sandfleet_workers{state="active", ready="false"}) / sum by (region, pool)
          (sandfleet_workers{state="active"}) > 0.2
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: 'Over a fifth of the workers in pool {{ $labels.pool }} of region {{ $labels.region }} are silent.'
          description: 'Suspect the network first. Delete the workers that are really gone.'
      - alert: SandfleetSandboxesCrash
        expr: 'sum by (region, reason) (increase(sandfleet_sandboxes_crashed_total[10m])) > 10'
        labels: {severity: warning}
        annotations:
          summary: 'Sandboxes in region {{ $labels.region }} crash as {{ $labels.reason }}.'
          description: 'Run `sandfleet sandbox list --state crashed`, and then `sandfleet audit explain`.'
      - alert: SandfleetSavesFail
        expr: 'sum by (region) (increase(sandfleet_save_failures_total{cause="other"}[10m])) > 5'
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'Saves fail in region {{ $labels.region }}, so sandboxes can neither hibernate nor move.'
          description: '`sandfleet events --type SandboxSaveFailed` says why. Suspect the blob store, and workers'' disks.'
      - alert: SandfleetPausesUnsaved
        expr: 'max by (region, pool) (sandfleet_unsaved_sandboxes) > 0'
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: 'Paused sandboxes in pool {{ $labels.pool }} of region {{ $labels.region }} would not survive their machines.'
          description: '`sandfleet sandbox list --state paused` says why. A tenant may be at its storage limit.'
      - alert: SandfleetRestoresFail
        expr: 'sum by (region) (increase(sandfleet_restore_failures_total[10m])) > 5'
        labels: {severity: warning}
        annotations:
          summary: 'Workers in region {{ $labels.region }} fail to restore sandboxes. The checkpoints are kept.'
          description: '`sandfleet events --type SandboxRequeued,SandboxHibernated` says why.'
      - alert: SandfleetCheckpointsFilling
        expr: 'max by (region) (sandfleet_checkpoint_bytes / sandfleet_blob_limit_bytes) > 0.6'
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'Checkpoints take over 60% of what region {{ $labels.region }} may keep in its blob store. At 75%, with layers, pauses are not saved.'
          description: 'Raise `images.max_mib` and the store''s size, or release hibernated sandboxes.'
      - alert: SandfleetRegionUnreachable
        expr: 'max by (region, peer) (sandfleet_region_reachable) == 0'
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: 'Region {{ $labels.region }} cannot reach region {{ $labels.peer }}.'
          description: 'Each serves its own work. Check the hub, and the links to it.'
      - alert: SandfleetCopyStale
        expr: >-
          min by (region, peer) (sandfleet_region_stale) == 1 and on (region, peer) max by (region, peer)
          (sandfleet_region_reachable) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'The copy of region {{ $labels.peer }} in region {{ $labels.region }} is not up to date.'
          description: '`sandfleet region list` says why.'

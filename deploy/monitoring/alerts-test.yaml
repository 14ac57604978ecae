# Each alert fires for region `bad`, and not for region `ok`, which comes close.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'sandfleet_server_is_leader{region="bad", instance="a"}', values: 0x40}
      - {series: 'sandfleet_server_is_leader{region="ok", instance="a"}', values: 0x40}
      - {series: 'sandfleet_server_is_leader{region="bad", instance="b"}', values: 0x40}
      - {series: 'sandfleet_server_is_leader{region="ok", instance="b"}', values: 1x40}
    alert_rule_test:
      - alertname: SandfleetNoLeader
        eval_time: 35m
        exp_alerts:
          - exp_labels: {region: bad, severity: critical}
            exp_annotations:
              summary: 'No server leads region bad, so it takes no claims.'
              description: 'Run `sandfleet operator raft list-peers --stale`, and read the servers'' logs.'
  - interval: 1m
    input_series:
      - {series: 'up{job="sandfleet-server", instance="a"}', values: 0x40}
      - {series: 'up{job="sandfleet-server", instance="b"}', values: 1x40}
      - {series: 'up{job="sandfleet-agent", instance="c"}', values: 0x40}
    alert_rule_test:
      - alertname: SandfleetTargetDown
        eval_time: 35m
        exp_alerts:
          - exp_labels: {job: sandfleet-server, instance: a, severity: critical}
            exp_annotations:
              summary: 'sandfleet-server at a cannot be scraped.'
              description: 'Check that it runs, and that the token of the scrape has not been revoked.'
  - interval: 1m
    input_series:
      - {series: 'sandfleet_cluster_healthy{region="bad"}', values: 0x40}
      - {series: 'sandfleet_cluster_healthy{region="ok"}', values: 1x32 0x8}
    alert_rule_test:
      - alertname: SandfleetClusterUnhealthy
        eval_time: 35m
        exp_alerts:
          - exp_labels: {region: bad, severity: warning}
            exp_annotations:
              summary: 'A NATS node or a server of region bad is down or behind.'
              description: 'Run `sandfleet operator autopilot health`.'
  - interval: 1m
    input_series:
      - {series: 'sandfleet_log_term{region="bad"}', values: 1+1x40}
      - {series: 'sandfleet_log_term{region="ok"}', values: 1x30 3x10}
    alert_rule_test:
      - alertname: SandfleetFrequentElections
        eval_time: 35m
        exp_alerts:
          - exp_labels: {region: bad, severity: warning}
            exp_annotations:
              summary: 'Region bad keeps changing its leader.'
              description: 'Each server''s log says why its term ended.'
  - interval: 1m
    input_series:
      - {series: 'sandfleet_commit_duration_seconds_bucket{region="bad", le="0.25"}', values: 0+90x40}
      - {series: 'sandfleet_commit_duration_seconds_bucket{region="ok", le="0.25"}', values: 0+100x40}
      - {series: 'sandfleet_commit_duration_seconds_bucket{region="bad", le="0.5"}', values: 0+100x40}
      - {series: 'sandfleet_commit_duration_seconds_bucket{region="ok", le="0.5"}', values: 0+100x40}
      - {series: 'sandfleet_commit_duration_seconds_bucket{region="bad", le="+Inf"}', values: 0+100x40}
      - {series: 'sandfleet_commit_duration_seconds_bucket{region="ok", le="+Inf"}', values: 0+100x40}
    alert_rule_test:
      - alertname: SandfleetSlowCommits
        eval_time: 35m
        exp_alerts:
          - exp_labels: {region: bad, severity: warning}
            exp_annotations:
              summary: 'Commits in region bad take over 250 ms.'
              description: 'Look at the disks of the NATS nodes, and at the network between them.'
  - interval: 1m
    input_series:
      - {series: 'sandfleet_claims_total{region="bad", outcome="overloaded"}', values: 0+50x40}
      - {series: 'sandfleet_claims_total{region="ok", outcome="overloaded"}', values: 0+5x40}
      - {series: 'sandfleet_claims_total{region="bad", outcome="accepted"}', values: 0+1000x40}
      - {series: 'sandfleet_claims_total{region="ok", outcome="accepted"}', values: 0+1000x40}
    alert_rule_test:
      - alertname: SandfleetOverloaded
        eval_time: 35m
        exp_alerts:
          - exp_labels: {region: bad, severity: warning}
            exp_annotations:
              summary: 'Region bad turns away over 1% of claims as overloaded.'
              description: 'Add workers if the queue is full. Otherwise spread the load over more regions.'
  - interval: 1m
    input_series:
      - {series: 'sandfleet_oldest_waiting_claim_seconds{region="bad", pool="ci"}', values: 0+60x40}
      - {series: 'sandfleet_oldest_waiting_claim_seconds{region="ok", pool="ci"}', values: 200x40}
    alert_rule_test:
      - alertname: SandfleetClaimsWait
        eval_time: 35m
        exp_alerts:
          - exp_labels: {region: bad, pool: ci, severity: warning}
            exp_annotations:
              summary: 'A claim in pool ci of region bad has waited over 5 minutes.'
              description: '`sandfleet sandbox list --state pending` says why.'
  - interval: 1m
    input_series:
      - {series: 'sandfleet_placement_paused{region="bad"}', values: 1x40}
      - {series: 'sandfleet_placement_paused{region="ok"}', values: 0x20 1x20}
    alert_rule_test:
      - alertname: SandfleetPlacementPaused
        eval_time: 35m
        exp_alerts:
          - exp_labels: {region: bad, severity: warning}
            exp_annotations:
              summary: 'Placement in region bad is still paused.'
              description: 'Run `sandfleet operator scheduler set pause_placement=false`.'
  - interval: 1m
    input_series:
      - {series: 'sandfleet_machines_desired{region="bad", pool="ci"}', values: 5x40}
      - {series: 'sandfleet_machines_desired{region="ok", pool="ci"}', values: 5x40}
      - {series: 'sandfleet_machines{region="bad", pool="ci", standing="serving"}', values: 3x40}
      - {series: 'sandfleet_machines{region="ok", pool="ci", standing="serving"}', values: 3x10 5x30}
    alert_rule_test:
      - alertname: SandfleetFleetTooSmall
        eval_time: 35m
        exp_alerts:
          - exp_labels: {region: bad, pool: ci, severity: warning}
            exp_annotations:
              summary: 'Pool ci of region bad has fewer machines than it wants.'
              description: 'Run `sandfleet pool plan`, and read the executor''s log.'
  - interval: 1m
    input_series:
      - {series: 'sandfleet_inventory_age_seconds{region="bad", pool="ci"}', values: 0+60x40}
      - {series: 'sandfleet_inventory_age_seconds{region="ok", pool="ci"}', values: 0+60x40}
      - {series: 'sandfleet_machines{region="bad", pool="ci", standing="serving"}', values: 3x40}
      - {series: 'sandfleet_machines{region="ok", pool="ci", standing="serving"}', values: 0x40}
    alert_rule_test:
      - alertname: SandfleetExecutorSilent
        eval_time: 35m
        exp_alerts:
          - exp_labels: {region: bad, pool: ci, severity: warning}
            exp_annotations:
              summary: 'The executor of pool ci in region bad has stopped reporting.'
              description: 'Until it reports, no machine that has run is removed.'
  - interval: 1m
    input_series:
      - {series: 'sandfleet_executor_failed_calls_total{region="bad", pool="ci", call="create"}', values: 0+1x40}
      - {series: 'sandfleet_executor_failed_calls_total{region="ok", pool="ci", call="create"}', values: 0x30 1x10}
    alert_rule_test:
      - alertname: SandfleetProviderFails
        eval_time: 35m
        exp_alerts:
          - exp_labels: {region: bad, pool: ci, call: create, severity: warning}
            exp_annotations:
              summary: 'The provider of pool ci in region bad fails to create machines.'
              description: 'The executor''s log has what the provider said.'
  - interval: 1m
    input_series:
      - {series: 'sandfleet_workers{region="bad", pool="ci", state="active", ready="false"}', values: 3x40}
      - {series: 'sandfleet_workers{region="ok", pool="ci", state="active", ready="false"}', values: 1x40}
      - {series: 'sandfleet_workers{region="bad", pool="ci", state="active", ready="true"}', values: 7x40}
      - {series: 'sandfleet_workers{region="ok", pool="ci", state="active", ready="true"}', values: 9x40}
    alert_rule_test:
      - alertname: SandfleetWorkersNotReady
        eval_time: 35m
        exp_alerts:
          - exp_labels: {region: bad, pool: ci, severity: critical}
            exp_annotations:
              summary: 'Over a fifth of the workers in pool ci of region bad are silent.'
              description: 'Suspect the network first. Delete the workers that are really gone.'
  - interval: 1m
    input_series:
      - {series: 'sandfleet_sandboxes_crashed_total{region="bad", reason="worker_lost"}', values: 0+5x40}
      - {series: 'sandfleet_sandboxes_crashed_total{region="ok", reason="worker_lost"}', values: 0x30 4x10}
    alert_rule_test:
      - alertname: SandfleetSandboxesCrash
        eval_time: 35m
        exp_alerts:
          - exp_labels: {region: bad, reason: worker_lost, severity: warning}
            exp_annotations:
              summary: 'Sandboxes in region bad crash as worker_lost.'
              description: 'Run `sandfleet sandbox list --state crashed`, and then `sandfleet audit explain`.'
  - interval: 1m
    input_series:
      - {series: 'sandfleet_region_reachable{region="bad", peer="us"}', values: 0x40}
      - {series: 'sandfleet_region_reachable{region="ok", peer="us"}', values: 1x40}
    alert_rule_test:
      - alertname: SandfleetRegionUnreachable
        eval_time: 35m
        exp_alerts:
          - exp_labels: {region: bad, peer: us, severity: critical}
            exp_annotations:
              summary: 'Region bad cannot reach region us.'
              description: 'Each serves its own work. Check the hub, and the links to it.'
  - interval: 1m
    input_series:
      - {series: 'sandfleet_region_stale{region="bad", peer="us"}', values: 1x40}
      - {series: 'sandfleet_region_stale{region="ok", peer="us"}', values: 1x40}
      - {series: 'sandfleet_region_reachable{region="bad", peer="us"}', values: 1x40}
      - {series: 'sandfleet_region_reachable{region="ok", peer="us"}', values: 0x40}
    alert_rule_test:
      - alertname: SandfleetCopyStale
        eval_time: 35m
        exp_alerts:
          - exp_labels: {region: bad, peer: us, severity: warning}
            exp_annotations:
              summary: 'The copy of region us in region bad is not up to date.'
              description: '`sandfleet region list` says why.'
  - interval: 1m
    input_series:
      - {series: 'sandfleet_store_used_bytes{region="bad"}', values: 56x20 80x20}
      - {series: 'sandfleet_store_used_bytes{region="ok"}', values: 54x20 78x20}
      - {series: 'sandfleet_store_limit_bytes{region="bad"}', values: 100x41}
      - {series: 'sandfleet_store_limit_bytes{region="ok"}', values: 100x41}
      - {series: 'sandfleet_archive_failing{region="bad"}', values: 1x41}
      - {series: 'sandfleet_archive_failing{region="ok"}', values: 0x12 1x2 0x20}
    alert_rule_test:
      - alertname: SandfleetArchiveFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {region: bad, severity: warning}
            exp_annotations:
              summary: 'The log of region bad cannot be archived, so its newest part is not trimmed.'
              description: 'Run `sandfleet operator store show` for the cause, and mend S3 before the store fills.'
      - alertname: SandfleetStoreFilling
        eval_time: 15m
        exp_alerts:
          - exp_labels: {region: bad, severity: warning}
            exp_annotations:
              summary: 'NATS''s store in region bad is over 55% full. At 70% the oldest history is trimmed.'
              description: 'Run `sandfleet audit export` if you need that history, or give NATS more disk.'
      - alertname: SandfleetStoreInReserve
        eval_time: 35m
        exp_alerts:
          - exp_labels: {region: bad, severity: critical}
            exp_annotations:
              summary: 'Only the reserve is left of NATS''s store in region bad, so claims are refused.'
              description: 'Run `sandfleet operator store show`, and give NATS more disk.'
  - interval: 1m
    input_series:
      - {series: 'sandfleet_save_failures_total{region="bad", cause="other"}', values: 0+1x40}
      - {series: 'sandfleet_save_failures_total{region="ok", cause="other"}', values: 0x30 4x10}
      - {series: 'sandfleet_save_failures_total{region="ok", cause="busy"}', values: 0+9x40}
    alert_rule_test:
      - alertname: SandfleetSavesFail
        eval_time: 35m
        exp_alerts:
          - exp_labels: {region: bad, severity: warning}
            exp_annotations:
              summary: 'Saves fail in region bad, so sandboxes can neither hibernate nor move.'
              description: '`sandfleet events --type SandboxSaveFailed` says why. Suspect the blob store, and workers'' disks.'
  - interval: 1m
    input_series:
      - {series: 'sandfleet_unsaved_sandboxes{region="bad", pool="p"}', values: 1x40}
      - {series: 'sandfleet_unsaved_sandboxes{region="ok", pool="p"}', values: 0x10 1x30}
    alert_rule_test:
      - alertname: SandfleetPausesUnsaved
        eval_time: 35m
        exp_alerts:
          - exp_labels: {region: bad, pool: p, severity: warning}
            exp_annotations:
              summary: 'Paused sandboxes in pool p of region bad would not survive their machines.'
              description: '`sandfleet sandbox list --state paused` says why. A tenant may be at its storage limit.'
  - interval: 1m
    input_series:
      - {series: 'sandfleet_restore_failures_total{region="bad"}', values: 0+1x40}
      - {series: 'sandfleet_restore_failures_total{region="ok"}', values: 0x30 4x10}
    alert_rule_test:
      - alertname: SandfleetRestoresFail
        eval_time: 35m
        exp_alerts:
          - exp_labels: {region: bad, severity: warning}
            exp_annotations:
              summary: 'Workers in region bad fail to restore sandboxes. The checkpoints are kept.'
              description: '`sandfleet events --type SandboxRequeued,SandboxHibernated` says why.'
  - interval: 1m
    input_series:
      - {series: 'sandfleet_checkpoint_bytes{region="bad"}', values: 61x40}
      - {series: 'sandfleet_checkpoint_bytes{region="ok"}', values: 59x40}
      - {series: 'sandfleet_blob_limit_bytes{region="bad"}', values: 100x40}
      - {series: 'sandfleet_blob_limit_bytes{region="ok"}', values: 100x40}
    alert_rule_test:
      - alertname: SandfleetCheckpointsFilling
        eval_time: 35m
        exp_alerts:
          - exp_labels: {region: bad, severity: warning}
            exp_annotations:
              summary: 'Checkpoints take over 60% of what region bad may keep in its blob store. At 75%, with layers, pauses are not saved.'
              description: 'Raise `images.max_mib` and the store''s size, or release hibernated sandboxes.'

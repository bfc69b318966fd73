# Alerts for hopwise. docs/metrics.md explains them.
#
# A burn rate is the share of late requests over the share that the class's `objective` allows. At 1, a
# 30-day error budget lasts exactly 30 days. Each alert needs a long window, so that a blip does not
# fire it, and a short one, so that it ends soon after the trouble does.
groups:
  - name: hopwise-burn-rates
    rules:
      - record: class:hopwise_burn:rate5m
        expr: |
          sum by (job, class) (rate(hopwise_target_requests_total{on_time="false"}[5m]))
            / (sum by (job, class) (rate(hopwise_target_requests_total[5m])) > 0)
            / (1 - max by (job, class) (hopwise_class_objective))
      - record: class:hopwise_burn:rate30m
        expr: |
          sum by (job, class) (rate(hopwise_target_requests_total{on_time="false"}[30m]))
            / (sum by (job, class) (rate(hopwise_target_requests_total[30m])) > 0)
            / (1 - max by (job, class) (hopwise_class_objective))
      - record: class:hopwise_burn:rate1h
        expr: |
          sum by (job, class) (rate(hopwise_target_requests_total{on_time="false"}[1h]))
            / (sum by (job, class) (rate(hopwise_target_requests_total[1h])) > 0)
            / (1 - max by (job, class) (hopwise_class_objective))
      - record: class:hopwise_burn:rate6h
        expr: |
          sum by (job, class) (rate(hopwise_target_requests_total{on_time="false"}[6h]))
            / (sum by (job, class) (rate(hopwise_target_requests_total[6h])) > 0)
            / (1 - max by (job, class) (hopwise_class_objective))
      - record: class:hopwise_burn:rate3d
        expr: |
          sum by (job, class) (rate(hopwise_target_requests_total{on_time="false"}[3d]))
            / (sum by (job, class) (rate(hopwise_target_requests_total[3d])) > 0)
            / (1 - max by (job, class) (hopwise_class_objective))

      # The highest burn rate is 1 / (1 - objective), so an objective under 93% can never reach 14.4.
      - alert: HopwiseBudgetBurningFast
        expr: class:hopwise_burn:rate1h > 14.4 and class:hopwise_burn:rate5m > 14.4
        for: 2m
        labels: { severity: page }
        annotations:
          summary: Class {{ $labels.class }} has spent 2% of a month's error budget in an hour
          action: Compare the median with the p99 on the dashboard, or run hopwise probe.
      - alert: HopwiseBudgetBurning
        expr: class:hopwise_burn:rate6h > 6 and class:hopwise_burn:rate30m > 6
        for: 15m
        labels: { severity: page }
        annotations:
          summary: Class {{ $labels.class }} has spent 5% of a month's error budget in six hours
          action: Compare the median with the p99 on the dashboard, or run hopwise probe.
      - alert: HopwiseBudgetRunningOut
        expr: class:hopwise_burn:rate3d > 1 and class:hopwise_burn:rate6h > 1
        for: 1h
        labels: { severity: ticket }
        annotations:
          summary: At this rate, class {{ $labels.class }} will miss its objective for the month
          action: Add replicas, or set targets that the fleet can meet.
      - alert: HopwiseTenantLate
        expr: |
          (sum by (job, class, tenant) (rate(hopwise_tenant_target_requests_total{on_time="false"}[15m])) > 1 / 60)
            / sum by (job, class, tenant) (rate(hopwise_tenant_target_requests_total[15m]))
            / on (job, class) group_left () (1 - max by (job, class) (hopwise_class_objective)) > 14.4
        for: 15m
        labels: { severity: ticket }
        annotations:
          summary: Tenant {{ $labels.tenant }} is often late in class {{ $labels.class }}
          action: Open its troubled requests on the dashboard. It may be asking for more than its share.

  - name: hopwise-health
    rules:
      - alert: HopwiseNoReplica
        # Every pool has a queue, even one with no replicas to count.
        expr: |
          max by (job, instance, pool) (hopwise_queue_requests)
            unless max by (job, instance, pool) (hopwise_replica_available) == 1
        for: 1m
        labels: { severity: page }
        annotations:
          summary: Pool {{ $labels.pool }} has no available replica
          action: /api/replicas on the admin port gives each one's state and the reason.
      - alert: HopwiseRequestsFailing
        expr: |
          sum by (job, pool) (rate(hopwise_requests_total{code=~"replica_failed|timeout"}[5m]))
            / sum by (job, pool) (rate(hopwise_requests_total[5m])) > 0.05
        for: 5m
        labels: { severity: page }
        annotations:
          summary: Over 5% of requests to pool {{ $labels.pool }} fail or time out
          action: /api/requests?view=troubled on the admin port lists them.
      - alert: HopwiseCacheSpaceShort
        expr: max by (job, pool) (max_over_time(hopwise_queue_held_requests[5m])) > 0
        for: 15m
        labels: { severity: ticket }
        annotations:
          summary: Pool {{ $labels.pool }} keeps holding requests for cache space
          action: Compare hopwise_working_set_tokens with hopwise_capacity_tokens, and add replicas or KV memory.
      - alert: HopwiseReplicaSlow
        expr: min by (job, pool, replica) (hopwise_replica_slowness_ratio) > 1.5
        for: 30m
        labels: { severity: ticket }
        annotations:
          summary: Replica {{ $labels.replica }} is much slower than its siblings
          action: Compare its hardware, clocks and flags with theirs. In a mixed fleet, silence this.
      - alert: HopwiseGpuThrottled
        # A power cap is usual under load, so it counts only on a replica that is slow.
        expr: >-
          max by (job, pool, replica, reason) (hopwise_replica_gpu_throttled{reason!="power-cap"}) == 1
          or (max by (job, pool, replica, reason) (hopwise_replica_gpu_throttled) == 1
          and on (job, pool, replica) hopwise_replica_slowness_ratio > 1.5)
        for: 5m
        labels: { severity: ticket }
        annotations:
          summary: A GPU of replica {{ $labels.replica }} is throttled ({{ $labels.reason }})
          action: Look at the machine's cooling, its power supply and the GPU's power limit.
      - alert: HopwiseGpuError
        expr: max by (job, pool, replica) (hopwise_replica_gpu_xid) > 0
        labels: { severity: ticket }
        annotations:
          summary: A GPU of replica {{ $labels.replica }} reports XID error {{ $value }}
          action: Find it in the machine's kernel log. If the hardware is at fault, drain the replica and reset the GPU.
      - alert: HopwiseGpuExporterDown
        expr: max by (job, pool, replica) (hopwise_replica_gpu_exporter_up) == 0
        for: 15m
        labels: { severity: ticket }
        annotations:
          summary: Nothing is known of the GPUs of replica {{ $labels.replica }}
          action: See gpus_error in /api/replicas on the admin port.
      - alert: HopwiseDiscoveryDown
        expr: hopwise_discovery_up == 0
        for: 5m
        labels: { severity: ticket }
        annotations:
          summary: Pool {{ $labels.pool }} cannot follow {{ $labels.service }}, so new pods get no requests
          action: See services in /api/replicas on the admin port.
      - alert: HopwiseBudgetLow
        expr: min by (job, tenant, per) (hopwise_tenant_budget_remaining / hopwise_tenant_budget_limit) > 0 < 0.1
        labels: { severity: ticket }
        annotations:
          summary: Tenant {{ $labels.tenant }} has less than a tenth of its budget for the {{ $labels.per }} left
          action: hopwise usage shows what it went on. Raise the budget, or warn the tenant.
      - alert: HopwiseBudgetSpent
        expr: min by (job, tenant, per) (hopwise_tenant_budget_remaining) == 0
        labels: { severity: ticket }
        annotations:
          summary: Tenant {{ $labels.tenant }} has spent its budget for the {{ $labels.per }}, and is being refused
          action: A higher budget in the config takes effect at once.
      - alert: HopwiseCanaryRolledBack
        expr: max by (job, model) (hopwise_canary_rolled_back) == 1
        labels: { severity: ticket }
        annotations:
          summary: The canary of {{ $labels.model }} has rolled itself back
          action: /api/canaries on the admin port names the limit that it broke.
      - alert: HopwiseReloadFailed
        expr: hopwise_config_valid == 0
        for: 5m
        labels: { severity: ticket }
        annotations:
          summary: The config on disk is not valid, so a restart would fail
          action: Run hopwise check on it.
      - alert: HopwiseLedgerDown
        expr: hopwise_ledger_up == 0
        for: 5m
        labels: { severity: ticket }
        annotations:
          summary: The usage ledger cannot be written, so a restart would lose usage
          action: /api/status on the admin port says why. Free disk space, or move a damaged file away.
      - alert: HopwiseStoreDown
        expr: hopwise_store_up == 0
        for: 5m
        labels: { severity: ticket }
        annotations:
          summary: The shared store does not answer, so each gateway applies limits alone
          action: Look at the store and the way to it.
      - alert: HopwiseIdentityProviderDown
        expr: hopwise_identity_provider_up == 0
        for: 15m
        labels: { severity: ticket }
        annotations:
          summary: The identity provider's keys cannot be fetched, so tokens signed with a new key would be refused
          action: See identity_error in /api/status on the admin port.
      - alert: HopwiseTelemetryDropped
        expr: rate(hopwise_dropped_total[5m]) > 0
        for: 10m
        labels: { severity: ticket }
        annotations:
          summary: Records of the kind {{ $labels.kind }} are being dropped
          action: The log's reader or the trace collector is down or too slow.

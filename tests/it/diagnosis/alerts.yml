# For `promtool test rules`: each alert fires on what it is for, and not on a healthy class.
rule_files: [../../../config/prometheus/alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      # Of 100 requests a minute, these classes have 20, 8, 2 and 0 late. `mended` has 20 for an hour.
      - { series: 'hopwise_target_requests_total{class="fast",on_time="false"}', values: 0+20x90 }
      - { series: 'hopwise_target_requests_total{class="fast",on_time="true"}', values: 0+80x90 }
      - { series: 'hopwise_target_requests_total{class="steady",on_time="false"}', values: 0+8x90 }
      - { series: 'hopwise_target_requests_total{class="steady",on_time="true"}', values: 0+92x90 }
      - { series: 'hopwise_target_requests_total{class="slow",on_time="false"}', values: 0+2x90 }
      - { series: 'hopwise_target_requests_total{class="slow",on_time="true"}', values: 0+98x90 }
      - { series: 'hopwise_target_requests_total{class="well",on_time="false"}', values: 0x90 }
      - { series: 'hopwise_target_requests_total{class="well",on_time="true"}', values: 0+100x90 }
      - { series: 'hopwise_target_requests_total{class="mended",on_time="false"}', values: 0+20x60 1200x30 }
      - { series: 'hopwise_target_requests_total{class="mended",on_time="true"}', values: 0+80x90 }
      - { series: 'hopwise_class_objective{class="fast"}', values: 0.99x90 }
      - { series: 'hopwise_class_objective{class="steady"}', values: 0.99x90 }
      - { series: 'hopwise_class_objective{class="slow"}', values: 0.99x90 }
      - { series: 'hopwise_class_objective{class="well"}', values: 0.99x90 }
      - { series: 'hopwise_class_objective{class="mended"}', values: 0.99x90 }
    promql_expr_test:
      - expr: count by (class) (ALERTS{alertname="HopwiseBudgetBurningFast",alertstate="firing"})
        eval_time: 68m
        exp_samples: [{ labels: '{class="fast"}', value: 1 }]
      - expr: count by (class) (ALERTS{alertstate="firing"})
        eval_time: 89m
        exp_samples:
          - { labels: '{class="fast"}', value: 3 }
          - { labels: '{class="steady"}', value: 2 }
          - { labels: '{class="slow"}', value: 1 }
          - { labels: '{class="mended"}', value: 1 }

  - interval: 1m
    input_series:
      - { series: 'hopwise_queue_requests{pool="down"}', values: 0x40 }
      - { series: 'hopwise_queue_requests{pool="empty"}', values: 0x40 }
      - { series: 'hopwise_queue_requests{pool="up"}', values: 0x40 }
      - { series: 'hopwise_replica_available{pool="down",replica="a"}', values: 0x40 }
      - { series: 'hopwise_replica_available{pool="up",replica="b"}', values: 0x40 }
      - { series: 'hopwise_replica_available{pool="up",replica="c"}', values: 1x40 }
      - { series: 'hopwise_requests_total{pool="up",code="ok"}', values: 0+90x40 }
      - { series: 'hopwise_requests_total{pool="up",code="timeout"}', values: 0+10x40 }
      - { series: 'hopwise_queue_held_requests{pool="up"}', values: 3x40 }
      - { series: 'hopwise_queue_held_requests{pool="down"}', values: 0x28 9 0x10 }
      - { series: 'hopwise_replica_slowness_ratio{pool="up",replica="c"}', values: 2x40 }
      - { series: 'hopwise_canary_rolled_back{model="m"}', values: 1x40 }
      - { series: 'hopwise_tenant_budget_limit{tenant="ample"}', values: 100x40 }
      - { series: 'hopwise_tenant_budget_remaining{tenant="ample"}', values: 50x40 }
      - { series: 'hopwise_tenant_budget_limit{tenant="low"}', values: 100x40 }
      - { series: 'hopwise_tenant_budget_remaining{tenant="low"}', values: 5x40 }
      - { series: 'hopwise_tenant_budget_limit{tenant="spent"}', values: 100x40 }
      - { series: 'hopwise_tenant_budget_remaining{tenant="spent"}', values: 0x40 }
      - { series: 'hopwise_class_objective{class="c"}', values: 0.99x40 }
      - { series: 'hopwise_tenant_target_requests_total{tenant="small",class="c",on_time="false"}', values: 0+5x40 }
      - { series: 'hopwise_tenant_target_requests_total{tenant="large",class="c",on_time="false"}', values: 0+5x40 }
      - { series: 'hopwise_tenant_target_requests_total{tenant="large",class="c",on_time="true"}', values: 0+9000x40 }
      - { series: 'hopwise_replica_gpu_throttled{pool="up",replica="c",reason="power-cap"}', values: 1x40 }
      - { series: 'hopwise_replica_gpu_throttled{pool="up",replica="busy",reason="power-cap"}', values: 1x40 }
      - { series: 'hopwise_replica_gpu_throttled{pool="up",replica="busy",reason="thermal"}', values: 0x40 }
      - { series: 'hopwise_replica_gpu_throttled{pool="up",replica="hot",reason="thermal"}', values: 1x40 }
      - { series: 'hopwise_replica_gpu_xid{pool="up",replica="c"}', values: 79x40 }
      - { series: 'hopwise_replica_gpu_xid{pool="up",replica="hot"}', values: 0x40 }
      - { series: 'hopwise_replica_gpu_exporter_up{pool="up",replica="blind"}', values: 0x40 }
      - { series: hopwise_discovery_up, values: 0x40 }
      - { series: hopwise_config_valid, values: 0x40 }
      - { series: hopwise_ledger_up, values: 0x40 }
      - { series: hopwise_store_up, values: 0x40 }
      - { series: hopwise_identity_provider_up, values: 0x40 }
      - { series: 'hopwise_dropped_total{kind="trace"}', values: 0+1x40 }
      - { series: 'hopwise_dropped_total{kind="access_log"}', values: 0x40 }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 35m
        exp_samples:
          - { labels: '{alertname="HopwiseNoReplica"}', value: 2 }
          - { labels: '{alertname="HopwiseRequestsFailing"}', value: 1 }
          - { labels: '{alertname="HopwiseCacheSpaceShort"}', value: 1 }
          - { labels: '{alertname="HopwiseReplicaSlow"}', value: 1 }
          - { labels: '{alertname="HopwiseGpuThrottled"}', value: 2 }
          - { labels: '{alertname="HopwiseGpuError"}', value: 1 }
          - { labels: '{alertname="HopwiseGpuExporterDown"}', value: 1 }
          - { labels: '{alertname="HopwiseDiscoveryDown"}', value: 1 }
          - { labels: '{alertname="HopwiseCanaryRolledBack"}', value: 1 }
          - { labels: '{alertname="HopwiseBudgetLow"}', value: 1 }
          - { labels: '{alertname="HopwiseBudgetSpent"}', value: 1 }
          - { labels: '{alertname="HopwiseTenantLate"}', value: 1 }
          - { labels: '{alertname="HopwiseReloadFailed"}', value: 1 }
          - { labels: '{alertname="HopwiseLedgerDown"}', value: 1 }
          - { labels: '{alertname="HopwiseStoreDown"}', value: 1 }
          - { labels: '{alertname="HopwiseIdentityProviderDown"}', value: 1 }
          - { labels: '{alertname="HopwiseTelemetryDropped"}', value: 1 }

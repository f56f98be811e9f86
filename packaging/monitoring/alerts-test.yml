# SPDX-License-Identifier: GPL-2.0
# For "promtool test rules". Port 1 has every fault, and port 2 has none.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'ib_mad_timeouts_total{port="1",qp="1"}', values: 0+60x30}
      - {series: 'ib_mad_timeouts_total{port="2",qp="1"}', values: 0+1x30}
      - {series: 'ib_mad_latency_seconds_bucket{port="1",class="sa",stage="wire",le="1.048576"}', values: 0+50x30}
      - {series: 'ib_mad_latency_seconds_bucket{port="1",class="sa",stage="wire",le="4.194304"}', values: 0+100x30}
      - {series: 'ib_mad_latency_seconds_bucket{port="1",class="sa",stage="wire",le="+Inf"}', values: 0+100x30}
      - {series: 'ib_mad_latency_seconds_bucket{port="2",class="sa",stage="wire",le="0.001024"}', values: 0+99x30}
      - {series: 'ib_mad_latency_seconds_bucket{port="2",class="sa",stage="wire",le="+Inf"}', values: 0+100x30}
      - {series: 'ib_mad_drops_total{port="1",reason="unread_limit"}', values: 0+1x30}
      - {series: 'ib_mad_drops_total{port="2",reason="unmatched"}', values: 0+1x30}
      - {series: 'ib_mad_drops_total{port="1",reason="lane_full"}', values: 0+1x30}
      - {series: 'ib_mad_resets_total{port="1"}', values: 0x14 1x15}
      - {series: 'ib_mad_resets_total{port="2"}', values: 3x30}
      - {series: 'ib_mad_subscriptions{port="1",state="waiting"}', values: 1x30}
      - {series: 'ib_mad_subscriptions{port="2",state="waiting"}', values: 0x17 1x2 0x10}
      - {series: 'ib_mad_subscriptions{port="2",state="in-force"}', values: 1x30}
    promql_expr_test:
      - expr: sum by (alertname, port) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="MadRequestsTimeOut",port="1"}', value: 1}
          - {labels: '{alertname="MadSaIsSlow",port="1"}', value: 1}
          - {labels: '{alertname="MadReaderLosesPackets",port="1"}', value: 1}
          - {labels: '{alertname="MadQpWasReset",port="1"}', value: 1}
          - {labels: '{alertname="MadFirmwareIsBehind",port="1"}', value: 1}
          - {labels: '{alertname="MadSubscriptionIsNotInForce",port="1"}', value: 1}

# SPDX-License-Identifier: GPL-2.0
groups:
  - name: ib-mad
    rules:
      - alert: MadRequestsTimeOut
        expr: sum by (instance, device, port) (rate(ib_mad_timeouts_total[5m])) > 0.1
        for: 10m
        annotations:
          summary: Requests go unanswered. "madctl latency show" names the silent peers.
      - alert: MadSaIsSlow
        expr: >
          histogram_quantile(0.9, sum by (instance, device, port, le)
          (rate(ib_mad_latency_seconds_bucket{class="sa", stage="wire"}[5m]))) > 1
        for: 10m
        annotations:
          summary: A tenth of the SA's answers take over a second. Run "madctl top" on the SM's node.
      - alert: MadReaderLosesPackets
        expr: >
          sum by (instance, device, port)
          (increase(ib_mad_drops_total{reason=~"unread_limit|listener_full|no_memory"}[5m])) > 0
        annotations:
          summary: A program is too far behind, or memory is short. "madctl log" names the program.
      - alert: MadQpWasReset
        expr: sum by (instance, device, port) (increase(ib_mad_resets_total[15m])) > 0
        annotations:
          summary: A QP failed or stalled. See "madctl log" and the kernel's log.
      - alert: MadFirmwareIsBehind
        expr: sum by (instance, device, port) (increase(ib_mad_drops_total{reason="lane_full"}[5m])) > 0
        annotations:
          summary: Requests come faster than the adapter's firmware answers. "madctl peer show" names the senders.
      - alert: MadSubscriptionIsNotInForce
        expr: sum by (instance, device, port) (ib_mad_subscriptions{state!="in-force"}) > 0
        for: 5m
        annotations:
          summary: Subscribers hear no notices. See "madctl notice show".

# Alert rules for Prometheus. They expect one `job` for each pipeline, whose name starts with `sluicebox`.
groups:
  - name: sluicebox
    rules:
      - alert: SluiceboxDown
        expr: max by (job) (up{job=~"sluicebox.*"}) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "No instance of {{ $labels.job }} answers."

      - alert: SluiceboxBlocked
        expr: max by (job, subject) (sluicebox_blocked_seconds) > 300
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.subject }} has held {{ $labels.job }} back for five minutes."
          description: "`sluicebox ctl status` gives the cause."

      - alert: SluiceboxGateClosed
        expr: max by (job, state) (sluicebox_gate{state!="ENABLED"}) == 1
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "The gate of {{ $labels.job }} has been {{ $labels.state }} for half an hour."

      # Set the limit above the rules' longest wait: ten times a `debounce`.
      - alert: SluiceboxStale
        expr: max by (job) (sluicebox_staleness_seconds) > 300
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "A change has waited five minutes for {{ $labels.job }} to bring it to Redis."
          description: "`sluicebox ctl status` shows what is pending and why, and `sluicebox ctl keys --pending` the keys."

      - alert: SluiceboxSlow
        expr: histogram_quantile(0.99, sum by (job, le) (rate(sluicebox_freshness_seconds_bucket[5m]))) > 60
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The slowest 1% of {{ $labels.job }}'s changes take over a minute to reach Redis."

      - alert: SluiceboxDeadRecords
        expr: sum by (job) (increase(sluicebox_records_total{outcome="dead"}[10m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "Records of {{ $labels.job }} are dying."
          description: "`sluicebox ctl dead-letters` lists them with their causes."

      - alert: SluiceboxRecordsExpired
        expr: sum by (job) (increase(sluicebox_expired_offsets_total[10m])) > 0
        labels: { severity: critical }
        annotations:
          summary: "Retention removed records before {{ $labels.job }} read them."

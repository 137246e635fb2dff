groups:
  - name: fuzzyserve
    rules:
      - alert: ReplicaDown
        expr: up{job="fuzzyserve"} == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} does not answer"}

      - alert: RedisUnreachable
        expr: fuzzyserve_redis_up == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} classifies, but cannot learn or swap"}

      - alert: ManyFailures
        expr: |
          sum(rate(fuzzyserve_requests_total{status=~"5..", route!~"/readyz|/v2/.*ready"}[5m]))
            / sum(rate(fuzzyserve_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations: {summary: Over 1% of requests fail or are shed}

      - alert: SlowAnswers
        expr: |
          histogram_quantile(0.99, sum by (le)
            (rate(fuzzyserve_request_duration_seconds_bucket{route="/classify"}[5m]))) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations: {summary: The p99 of /classify is over 50 ms}

      - alert: ReplicaBehind
        expr: fuzzyserve_lag_seconds > 120
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} serves an old state of {{ $labels.model }}"}

      - alert: ManyUncovered
        expr: |
          sum by (model) (rate(fuzzyserve_uncovered_total[15m]))
            / sum by (model) (rate(fuzzyserve_answers_total[15m])) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "The fallback gives over 20% of the answers of {{ $labels.model }}"}

      - alert: ManyNovel
        expr: |
          sum by (model) (rate(fuzzyserve_novel_total[15m]))
            / sum by (model) (rate(fuzzyserve_answers_total[15m])) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Over 5% of the examples for {{ $labels.model }} are novel"}

      - alert: ServedAccuracyFell
        expr: |
          sum by (model) (increase(fuzzyserve_served_correct_total{of="served"}[1h]))
            / sum by (model) (increase(fuzzyserve_served_labels_total{of="served"}[1h]))
          < sum by (model) (increase(fuzzyserve_served_correct_total{of="served"}[7d]))
            / sum by (model) (increase(fuzzyserve_served_labels_total{of="served"}[7d])) - 0.1
          and max by (model) (increase(fuzzyserve_served_labels_total{of="served"}[1h])) >= 200
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.model }} answers 10 points less accurately than over the week"}

      - alert: ServingOriginal
        expr: max by (model) (fuzzyserve_serving_original) == 1
        labels: {severity: warning}
        annotations: {summary: "What {{ $labels.model }} has learned is worse than its upload, which now answers"}

      - alert: RolloutStopped
        expr: max by (model) (fuzzyserve_rollout_stopped) == 1
        labels: {severity: warning}
        annotations: {summary: "The rollout of {{ $labels.model }} was stopped; its rollout route says why"}

      - alert: RecordBudgetLow
        expr: max(fuzzyserve_record_bytes / fuzzyserve_record_budget_bytes) > 0.8
        labels: {severity: critical}
        annotations: {summary: "Recorded decisions use over 80% of their budget; at 100% they get 507"}

      - alert: AccuracyFell
        expr: |
          min by (model) (fuzzyserve_stream_accuracy)
            < avg by (model) (avg_over_time(fuzzyserve_stream_accuracy[6h])) - 0.1
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.model }} is 10 points less accurate than of late"}

      # At a high rate each scrape sees different rows, so one unusual batch does not fire this.
      - alert: InputsDrifted
        expr: max by (model) (avg_over_time(fuzzyserve_drift_detected[30m])) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "The inputs or predictions of {{ $labels.model }} have drifted; see its drift route"}

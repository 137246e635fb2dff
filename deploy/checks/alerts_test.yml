# Unit tests of the alerting rules, for `promtool test rules`.
rule_files: [../compose/alerts.yml]
tests:
  - name: healthy replica fires no alerts
    interval: 1m
    input_series:
      - {series: 'up{job="fuzzyserve"}', values: 1x60}
      - {series: fuzzyserve_redis_up, values: 1x60}
      - {series: 'fuzzyserve_requests_total{status="200"}', values: 0+1000x60}
      - {series: 'fuzzyserve_requests_total{status="503"}', values: 0+1x60}
      - {series: 'fuzzyserve_request_duration_seconds_bucket{route="/classify",le="0.01"}', values: 0+1000x60}
      - {series: 'fuzzyserve_request_duration_seconds_bucket{route="/classify",le="+Inf"}', values: 0+1000x60}
      - {series: 'fuzzyserve_lag_seconds{model="m"}', values: 1x60}
      - {series: 'fuzzyserve_answers_total{model="m"}', values: 0+1000x60}
      - {series: 'fuzzyserve_uncovered_total{model="m"}', values: 0+10x60}
      - {series: 'fuzzyserve_novel_total{model="m"}', values: 0+10x60}
      - {series: 'fuzzyserve_stream_accuracy{model="m"}', values: 0.9x60}
      - {series: 'fuzzyserve_served_labels_total{model="m",of="served"}', values: 0+100x60}
      - {series: 'fuzzyserve_served_correct_total{model="m",of="served"}', values: 0+90x60}
      - {series: 'fuzzyserve_serving_original{model="m"}', values: 0x60}
      - {series: 'fuzzyserve_rollout_stopped{model="m"}', values: 0x60}
      - {series: 'fuzzyserve_drift_detected{model="m"}', values: 0x35 1x5 0x20}
      - {series: fuzzyserve_record_bytes, values: 10x60}
      - {series: fuzzyserve_record_budget_bytes, values: 100x60}
    promql_expr_test:
      - {expr: count(ALERTS), eval_time: 60m, exp_samples: []}

  - name: eight failure conditions fire eight alerts
    interval: 1m
    input_series:
      - {series: 'up{job="fuzzyserve"}', values: 0x60}
      - {series: fuzzyserve_redis_up, values: 0x60}
      - {series: 'fuzzyserve_requests_total{status="200"}', values: 0+1000x60}
      - {series: 'fuzzyserve_requests_total{status="503"}', values: 0+100x60}
      - {series: 'fuzzyserve_request_duration_seconds_bucket{route="/classify",le="0.1"}', values: 0+500x60}
      - {series: 'fuzzyserve_request_duration_seconds_bucket{route="/classify",le="+Inf"}', values: 0+1000x60}
      - {series: 'fuzzyserve_lag_seconds{model="m"}', values: 0+60x60}
      - {series: 'fuzzyserve_answers_total{model="m"}', values: 0+1000x60}
      - {series: 'fuzzyserve_uncovered_total{model="m"}', values: 0+500x60}
      - {series: 'fuzzyserve_novel_total{model="m"}', values: 0+100x60}
      - {series: 'fuzzyserve_stream_accuracy{model="m"}', values: 0.9x40 0.5x20}
    promql_expr_test:
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: "{}", value: 8}]

  - name: four problems of decisions and rollouts fire four alerts
    interval: 1m
    input_series:
      - {series: 'fuzzyserve_served_labels_total{model="m",of="served"}', values: 0+100x300}
      - {series: 'fuzzyserve_served_correct_total{model="m",of="served"}', values: 0+90x200 18050+50x100}
      - {series: 'fuzzyserve_serving_original{model="m"}', values: 1x300}
      - {series: 'fuzzyserve_rollout_stopped{model="m"}', values: 1x300}
      - {series: fuzzyserve_record_bytes, values: 90x300}
      - {series: fuzzyserve_record_budget_bytes, values: 100x300}
    promql_expr_test:
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 300m
        exp_samples: [{labels: "{}", value: 4}]

  - name: drift in most windows fires one alert for all replicas
    interval: 1m
    input_series:
      - {series: 'fuzzyserve_drift_detected{model="m",instance="a"}', values: 0x20 1x15 0x2 1x25}
      - {series: 'fuzzyserve_drift_detected{model="m",instance="b"}', values: 0x20 1x15 0x2 1x25}
    alert_rule_test:
      - {alertname: InputsDrifted, eval_time: 40m, exp_alerts: []}
      - alertname: InputsDrifted
        eval_time: 60m
        exp_alerts:
          - exp_labels: {model: m, severity: warning}
            exp_annotations: {summary: The inputs or predictions of m have drifted; see its drift route}

# For `promtool test rules`.
rule_files: [../../monitoring/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'leadout:spec_decode_speedup{model_name="poor"}', values: 1.0x60}
      - {series: 'leadout:spec_decode_speedup{model_name="good"}', values: 1.8x60}
      - {series: 'leadout:spec_decode_speedup{model_name="busy"}', values: 1.0x60}
      - {series: 'leadout:time_to_first_token_seconds_count{model_name="poor"}', values: 0+10x60}
      - {series: 'leadout:time_to_first_token_seconds_count{model_name="good"}', values: 0+10x60}
      - {series: 'leadout:time_to_first_token_seconds_count{model_name="busy"}', values: 0+10x60}
      - {series: 'leadout:spec_decode_num_bypasses_total{model_name="poor",reason="acceptance"}', values: 0+10x60}
      - {series: 'leadout:spec_decode_num_bypasses_total{model_name="poor",reason="load"}', values: 0x60}
      - {series: 'leadout:spec_decode_num_bypasses_total{model_name="good",reason="load"}', values: 0x60}
      - {series: 'leadout:spec_decode_num_bypasses_total{model_name="busy",reason="load"}', values: 0+9x60}
    promql_expr_test:
      - expr: ALERTS
        eval_time: 45m
        exp_samples:
          - labels: 'ALERTS{alertname="LeadoutSpeculationNotPaying",alertstate="firing",model_name="poor",severity="warning"}'
            value: 1

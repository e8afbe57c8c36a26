groups:
  - name: leadout
    rules:
      - alert: LeadoutDown
        expr: up{job="leadout"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer."
      - alert: LeadoutRequestsFailing
        expr: sum by (model_name) (increase(leadout:request_failure_total{reason=~"unavailable|error"}[5m])) > 0
        labels: {severity: critical}
        annotations:
          summary: Valid requests are ending in errors. The Router's log has a line for each.
      - alert: LeadoutOverloaded
        expr: sum by (model_name) (rate(leadout:request_failure_total{reason="overloaded"}[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Requests keep meeting a full queue. Raise the Target's max_replicas, or max_gpus.
      - alert: LeadoutFailingOver
        expr: sum by (model_name) (rate(leadout:failovers_total[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Targets keep failing in the middle of replies.
      - alert: LeadoutReplicaNotStarting
        expr: max by (model_name, deployment) (leadout:num_replicas{state="starting"}) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "A {{ $labels.deployment }} is still starting. The cluster may have no GPU for it."
      - alert: LeadoutCacheTooSmall
        expr: sum by (model_name) (rate(leadout:num_preemptions_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Requests keep being recomputed for lack of KV pages.
      - alert: LeadoutLearningHeldUp
        expr: max by (model_name) (leadout:learning_faults) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The drafter is not learning as it should. `leadout status` says why.
      # Bypass under load, or on request, says nothing about the drafter, so it does not count.
      - alert: LeadoutSpeculationNotPaying
        expr: >-
          avg by (model_name) (avg_over_time(leadout:spec_decode_speedup[10m])) < 1.02
          and
          sum by (model_name) (rate(leadout:spec_decode_num_bypasses_total{reason=~"load|request|policy|no_drafter"}[10m]))
          < 0.5 * sum by (model_name) (rate(leadout:time_to_first_token_seconds_count[10m]))
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Speculation is not paying. Try another drafter, or remove speculative_config to free its memory.

# For machines with 8 GB of memory: `make serve CONFIG=ray_config_small.yaml`.
http_options: {host: 127.0.0.1, port: 8000}
applications:
  - name: leadout
    import_path: leadout:build_app
    autoscaling_policy:
      policy_function: leadout.autoscale:Autoscaler
    args:                          # a change here restarts replicas
      model: HuggingFaceTB/SmolLM2-360M-Instruct
      kv_cache_memory_bytes: 536870912
      speculative_config:
        method: draft_model
        model: HuggingFaceTB/SmolLM2-135M-Instruct
        num_speculative_tokens: 8  # the largest block
    deployments:
      - name: Router
        user_config:               # a change here applies live
          policy: auto             # auto | table | fixed | off
      - name: Target
        autoscaling_config: {min_replicas: 1, max_replicas: 1}
      - name: Drafter
        autoscaling_config: {min_replicas: 1, max_replicas: 1}

# A Ray Serve config: `leadout serve ray_config.yaml` and `serve run ray_config.yaml` both take it.
# docs/configuration.md lists every key.
http_options: {host: 127.0.0.1, port: 8000}
applications:
  - name: leadout
    import_path: leadout:build_app
    autoscaling_policy:
      policy_function: leadout.autoscale:Autoscaler
    args:                          # a change here restarts replicas
      model: HuggingFaceTB/SmolLM2-1.7B-Instruct
      speculative_config:
        method: draft_model
        model: HuggingFaceTB/SmolLM2-135M-Instruct
        num_speculative_tokens: 16  # the largest block
    deployments:
      - name: Router
        user_config:               # a change here applies live
          policy: auto             # auto | table | fixed | off
      - name: Target
        autoscaling_config: {min_replicas: 1, max_replicas: 1}
      - name: Drafter
        autoscaling_config: {min_replicas: 1, max_replicas: 1}

# A 70B FP8 target split over two H100s, one of which it shares with an 8B drafter.
http_options: {host: 127.0.0.1, port: 8000}
applications:
  - name: leadout
    import_path: leadout:build_app
    autoscaling_policy:
      policy_function: leadout.autoscale:Autoscaler
    args:
      model: RedHatAI/Llama-3.3-70B-Instruct-FP8-dynamic
      device: gpu
      tensor_parallel_size: 2
      max_model_len: 32768
      speculative_config:
        model: RedHatAI/Meta-Llama-3.1-8B-Instruct-FP8-dynamic
        placement: shared
    deployments:
      - name: Router
        user_config:
          policy: auto
          failover_timeout_s: 600 # a lone target of this size takes minutes to load again
      - name: Target
        autoscaling_config: {min_replicas: 1, max_replicas: 1}
        ray_actor_options: {accelerator_type: H100, num_gpus: 0.6} # for each rank
      - name: Drafter
        autoscaling_config: {min_replicas: 1, max_replicas: 1}

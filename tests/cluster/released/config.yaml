# Up to eight cards: H100s for the targets, and cheaper L40S cards for the drafters, which go when load is
# too high for guessing to pay. `leadout render` writes the cluster for it. The models are gated.
http_options: {host: 127.0.0.1, port: 8000}
applications:
  - name: leadout
    import_path: leadout:build_app
    autoscaling_policy:
      policy_function: leadout.autoscale:Autoscaler
      policy_kwargs: {max_gpus: 8}
    args:
      model: meta-llama/Llama-3.1-8B-Instruct
      device: gpu
      max_model_len: 32768
      speculative_config:
        model: meta-llama/Llama-3.2-1B-Instruct
        placement: dedicated
    deployments:
      - name: Router
        num_replicas: 2
        user_config: {policy: auto}
      - name: Target
        autoscaling_config: {min_replicas: 2, max_replicas: 8, target_ongoing_requests: 32, downscale_delay_s: 600}
        ray_actor_options: {accelerator_type: H100, num_gpus: 1}
      - name: Drafter
        autoscaling_config: {min_replicas: 0, initial_replicas: 1, max_replicas: 2, downscale_delay_s: 600}
        ray_actor_options: {accelerator_type: L40S, num_gpus: 1}

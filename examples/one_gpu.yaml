# One GPU, for an 8B target and its 1B drafter. The models are gated, so set HF_TOKEN.
# `leadout check examples/one_gpu.yaml` says whether they fit your GPU.
http_options: {host: 127.0.0.1, port: 8000}
applications:
  - name: leadout
    import_path: leadout:build_app
    autoscaling_policy:
      policy_function: leadout.autoscale:Autoscaler
    args:
      model: meta-llama/Llama-3.1-8B-Instruct
      device: gpu
      max_model_len: 8192
      gpu_memory_utilization: 0.95 # for both models and both caches
      speculative_config:
        model: meta-llama/Llama-3.2-1B-Instruct
        placement: inline
    deployments:
      - name: Router
        user_config: {policy: auto}
      - name: Target
        autoscaling_config: {min_replicas: 1, max_replicas: 1}

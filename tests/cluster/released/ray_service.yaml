apiVersion: ray.io/v1
kind: RayService
metadata:
  name: leadout
spec:
  serveConfigV2: |
    http_options: {host: 0.0.0.0, port: 8000}
    applications:
    - name: leadout
      import_path: leadout:build_app
      autoscaling_policy: {policy_function: 'leadout.autoscale:Autoscaler'}
      args:
        model: meta-llama/Llama-3.1-8B-Instruct
        device: gpu
        max_model_len: 8192
        gpu_memory_utilization: 0.95
        speculative_config: {model: meta-llama/Llama-3.2-1B-Instruct, placement: shared,
          method: draft_model}
      deployments:
      - name: Router
        user_config: {policy: auto}
        graceful_shutdown_timeout_s: 65
        ray_actor_options:
          num_cpus: 0
          resources: {'node:__internal_head__': 0.001}
      - name: Target
        autoscaling_config: {target_ongoing_requests: 8, upscale_delay_s: 10, downscale_delay_s: 120,
          metrics_interval_s: 2, look_back_period_s: 10, min_replicas: 1, max_replicas: 1}
        graceful_shutdown_timeout_s: 60
        ray_actor_options: {num_cpus: 0, num_gpus: 0.6}
      - name: Drafter
        autoscaling_config: {target_ongoing_requests: 8, upscale_delay_s: 10, downscale_delay_s: 120,
          metrics_interval_s: 2, look_back_period_s: 10, min_replicas: 1, max_replicas: 1}
        ray_actor_options: {num_cpus: 0, num_gpus: 0.1}
    proxy_location: HeadOnly
  rayClusterDeletionDelaySeconds: 95
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 300
    headGroupSpec:
      labels: {}
      resources:
        CPU: '0'
        GPU: '0'
      rayStartParams:
        object-store-memory: '1073741824'
      template:
        spec:
          terminationGracePeriodSeconds: 95
          containers:
          - name: ray
            image: registry.example/leadout:0.1.0
            env:
            - name: RAY_USAGE_STATS_ENABLED
              value: '0'
            - name: RAY_USAGE_STATS_REPORT_URL
              value: disabled
            - name: RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS
              value: '1'
            - name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S
              value: '80'
            envFrom:
            - secretRef:
                name: keys
            resources:
              requests:
                cpu: '4'
                memory: 24Gi
              limits:
                cpu: '4'
                memory: 24Gi
            volumeMounts:
            - name: shared-mem
              mountPath: /dev/shm
            ports:
            - name: gcs-server
              containerPort: 6379
            - name: dashboard
              containerPort: 8265
            - name: serve
              containerPort: 8000
          volumes:
          - name: shared-mem
            emptyDir:
              medium: Memory
              sizeLimit: 8Gi
    workerGroupSpecs:
    - groupName: target
      replicas: 1
      minReplicas: 1
      maxReplicas: 1
      labels: {}
      resources:
        GPU: '1'
      rayStartParams:
        object-store-memory: '1073741824'
      template:
        spec:
          terminationGracePeriodSeconds: 95
          containers:
          - name: ray
            image: registry.example/leadout:0.1.0
            env:
            - name: RAY_USAGE_STATS_ENABLED
              value: '0'
            - name: RAY_USAGE_STATS_REPORT_URL
              value: disabled
            - name: RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS
              value: '1'
            - name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S
              value: '80'
            envFrom:
            - secretRef:
                name: keys
            resources:
              requests:
                cpu: '4'
                memory: 32Gi
                nvidia.com/gpu: '1'
              limits:
                cpu: '4'
                memory: 32Gi
                nvidia.com/gpu: '1'
            volumeMounts:
            - name: shared-mem
              mountPath: /dev/shm
          volumes:
          - name: shared-mem
            emptyDir:
              medium: Memory
              sizeLimit: 8Gi
          tolerations:
          - key: nvidia.com/gpu
            operator: Exists
            effect: NoSchedule

cluster_name: leadout
provider:
  type: aws
  region: us-east-1
max_workers: 1
idle_timeout_minutes: 5
head_node_type: head
available_node_types:
  head:
    resources:
      CPU: 0
      GPU: 0
    labels: {}
    node_config:
      InstanceType: m7i.2xlarge
      ImageId: ami-1
      BlockDeviceMappings:
      - DeviceName: /dev/sda1
        Ebs:
          VolumeSize: 500
          VolumeType: gp3
  target:
    min_workers: 1
    max_workers: 1
    resources:
      GPU: 1
    labels: {}
    node_config:
      InstanceType: g6.2xlarge
      ImageId: ami-1
      BlockDeviceMappings:
      - DeviceName: /dev/sda1
        Ebs:
          VolumeSize: 500
          VolumeType: gp3
auth:
  ssh_user: ubuntu
docker:
  image: registry.example/leadout:0.1.0
  container_name: leadout
  run_options:
  - --shm-size=8g
  - --stop-timeout=95
  - --ulimit=nofile=65536:65536
  - --env=RAY_USAGE_STATS_ENABLED=0
  - --env=RAY_USAGE_STATS_REPORT_URL=disabled
  - --env=RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS=1
  - --env=RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=80
file_mounts:
  /etc/leadout-secrets.env: keys
setup_commands: []
head_setup_commands: []
worker_setup_commands: []
head_start_ray_commands:
- ray stop
- set -a; . /etc/leadout-secrets.env; ray start --object-store-memory=1073741824 --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
- 'set -a; . /etc/leadout-secrets.env; printf %s ''{"http_options": {"host": "0.0.0.0", "port": 8000}, "applications":
  [{"name": "leadout", "import_path": "leadout:build_app", "autoscaling_policy": {"policy_function": "leadout.autoscale:Autoscaler"},
  "args": {"model": "meta-llama/Llama-3.1-8B-Instruct", "device": "gpu", "max_model_len": 8192, "gpu_memory_utilization":
  0.95, "speculative_config": {"model": "meta-llama/Llama-3.2-1B-Instruct", "placement": "shared", "method": "draft_model"}},
  "deployments": [{"name": "Router", "user_config": {"policy": "auto"}, "graceful_shutdown_timeout_s": 65, "ray_actor_options":
  {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}}}, {"name": "Target", "autoscaling_config": {"target_ongoing_requests":
  8, "upscale_delay_s": 10, "downscale_delay_s": 120, "metrics_interval_s": 2, "look_back_period_s": 10, "min_replicas":
  1, "max_replicas": 1}, "graceful_shutdown_timeout_s": 60, "ray_actor_options": {"num_cpus": 0, "num_gpus": 0.6}},
  {"name": "Drafter", "autoscaling_config": {"target_ongoing_requests": 8, "upscale_delay_s": 10, "downscale_delay_s":
  120, "metrics_interval_s": 2, "look_back_period_s": 10, "min_replicas": 1, "max_replicas": 1}, "ray_actor_options":
  {"num_cpus": 0, "num_gpus": 0.1}}]}], "proxy_location": "HeadOnly"}'' | leadout apply /dev/stdin --address auto
  --no-wait'
worker_start_ray_commands:
- ray stop
- set -a; . /etc/leadout-secrets.env; ray start --object-store-memory=1073741824 --address=$RAY_HEAD_IP:6379

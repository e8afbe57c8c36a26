"""Renders a RayService for KubeRay."""

import re
from dataclasses import dataclass

import ray
import yaml

from leadout.cluster.node_pools import (
    IDLE_NODE_TIMEOUT_S,
    MODEL_FOLDER,
    OBJECT_STORE_BYTES,
    SHARED_MEMORY_GIB,
    ClusterPlan,
    NodePool,
)
from leadout.cluster.resources import GPU_TYPE_LABEL
from leadout.config import Tree
from leadout.errors import StartupError

# KubeRay never passes a changed `minReplicas` or `maxReplicas` on to a running cluster. So a worker group's
# bounds are wide and fixed, and the replicas that Serve asks for decide how many pods there are.
_MIN_PODS = 0
_MAX_PODS = 1000
_GPU_RESOURCE = "nvidia.com/gpu"
# Where GKE's name for a GPU type is not just Ray's in lower case.
_GKE_GPU_NAMES = {
    "A100": ["tesla-a100", "a100-80gb"],
    "H100": ["h100-80gb", "h100-mega-80gb"],
    "H200": ["h200-141gb"],
}


@dataclass(frozen=True)
class PodSize:
    cpus: int
    memory_gib: int  # which includes what is written to /dev/shm


@dataclass(frozen=True)
class KubeRayOptions:
    """The flags of `leadout render kuberay`."""

    image: str
    head_size: PodSize
    worker_size: PodSize  # for each GPU
    secret: str | None = None
    model_volume: str | None = None
    namespace: str | None = None
    image_pull_secrets: tuple[str, ...] = ()
    service_account: str | None = None

    def __post_init__(self) -> None:
        names = self.namespace, self.secret, self.model_volume, self.service_account, *self.image_pull_secrets
        for name in names:
            if name and not re.fullmatch(r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?", name):
                raise StartupError(f"{name!r} is not a Kubernetes name, which has only a-z, 0-9, - and dots.")


def ray_service(plan: ClusterPlan, options: KubeRayOptions) -> Tree:
    """Build the RayService: the Serve config, and an autoscaling Ray cluster to run it on."""
    return {
        "apiVersion": "ray.io/v1",
        "kind": "RayService",
        "metadata": _metadata(plan, options),
        "spec": {
            "serveConfigV2": yaml.safe_dump(plan.config.tree, sort_keys=False, default_flow_style=None),
            "rayClusterDeletionDelaySeconds": plan.grace_period_s,
            "rayClusterConfig": {
                "rayVersion": ray.__version__,
                "authOptions": {"mode": "token"},
                "enableInTreeAutoscaling": True,
                "autoscalerOptions": {"version": "v2", "idleTimeoutSeconds": IDLE_NODE_TIMEOUT_S},
                "headGroupSpec": _head_group(plan, options),
                "workerGroupSpecs": [_worker_group(plan, options, pool) for pool in plan.pools],
            },
        },
    }


def pod_monitor(plan: ClusterPlan, options: KubeRayOptions) -> Tree:
    """Build a PodMonitor, with which the Prometheus Operator scrapes `/metrics` on the head pod."""
    route_prefix = plan.config.application.get("route_prefix") or "/"
    return {
        "apiVersion": "monitoring.coreos.com/v1",
        "kind": "PodMonitor",
        "metadata": _metadata(plan, options),
        "spec": {
            "selector": {"matchLabels": _head_pod_labels(plan)},
            "podMetricsEndpoints": [{"port": "serve", "path": f"{route_prefix.rstrip('/')}/metrics"}],
        },
    }


def _metadata(plan: ClusterPlan, options: KubeRayOptions) -> Tree:
    metadata = {"name": plan.name}
    if options.namespace:
        metadata["namespace"] = options.namespace
    return metadata


def _head_pod_labels(plan: ClusterPlan) -> dict[str, str]:
    return {"app.kubernetes.io/instance": plan.name, "app.kubernetes.io/component": "router"}


def _head_group(plan: ClusterPlan, options: KubeRayOptions) -> Tree:
    group = _group(plan, options, plan.head_labels, plan.head_resources, options.head_size)
    group["template"]["metadata"] = {"labels": _head_pod_labels(plan)}
    group["template"]["spec"]["containers"][0]["ports"] = [
        {"name": "gcs-server", "containerPort": 6379},
        {"name": "dashboard", "containerPort": 8265},
        {"name": "serve", "containerPort": plan.config.http_options["port"]},
    ]
    return group


def _worker_group(plan: ClusterPlan, options: KubeRayOptions, pool: NodePool) -> Tree:
    """Build a worker group whose pods each hold one replica, so that its ranks are on one machine."""
    units_per_pod = pool.units_per_replica
    initial_pods, most_pods = pool.node_bounds(units_per_pod)
    scale = units_per_pod if pool.unit == "GPU" else 1
    size = PodSize(options.worker_size.cpus * scale, options.worker_size.memory_gib * scale)
    return {
        "groupName": pool.name,
        "replicas": initial_pods,
        "minReplicas": _MIN_PODS,
        "maxReplicas": max(_MAX_PODS, most_pods),
        **_group(plan, options, pool.labels, pool.node_resources(units_per_pod), size),
    }


def _group(
    plan: ClusterPlan,
    options: KubeRayOptions,
    ray_labels: dict[str, str],
    ray_resources: dict[str, int],
    size: PodSize,
) -> Tree:
    """Build what the head group and a worker group have in common."""
    limits = _resource_limits(ray_resources, size)
    pod = _pod_spec(plan, options, limits)
    pod.update(_scheduling_constraints(ray_labels, has_gpus=_GPU_RESOURCE in limits))
    return {
        "labels": ray_labels,
        "resources": {resource: str(amount) for resource, amount in ray_resources.items()},
        "rayStartParams": {"object-store-memory": str(OBJECT_STORE_BYTES)},
        "template": {"spec": pod},
    }


def _resource_limits(ray_resources: dict[str, int], size: PodSize) -> dict[str, str]:
    """Size a container: as `size` says, or larger if its replicas reserve more from Ray."""
    memory_gib = size.memory_gib
    if ray_resources.get("memory"):
        memory_gib = max(memory_gib, (ray_resources["memory"] >> 30) + SHARED_MEMORY_GIB)
    limits = {"cpu": str(max(size.cpus, ray_resources.get("CPU", 0))), "memory": f"{memory_gib}Gi"}
    if ray_resources.get("GPU"):
        limits[_GPU_RESOURCE] = str(ray_resources["GPU"])
    return limits


def _pod_spec(plan: ClusterPlan, options: KubeRayOptions, limits: dict[str, str]) -> Tree:
    """Build the spec of a pod with one Ray container, whose resource requests equal its `limits`."""
    shared_memory = {"medium": "Memory", "sizeLimit": f"{SHARED_MEMORY_GIB}Gi"}
    volumes = [{"name": "shared-mem", "emptyDir": shared_memory}]
    mounts = [{"name": "shared-mem", "mountPath": "/dev/shm"}]
    if options.model_volume:
        volumes.append({"name": "models", "persistentVolumeClaim": {"claimName": options.model_volume}})
        mounts.append({"name": "models", "mountPath": MODEL_FOLDER})

    environment = plan.environment(has_model_volume=bool(options.model_volume))
    container = {
        "name": "ray",
        "image": options.image,
        "env": [{"name": name, "value": value} for name, value in environment.items()],
        "resources": {"requests": limits, "limits": limits},
        "volumeMounts": mounts,
    }
    if options.secret:
        container["envFrom"] = [{"secretRef": {"name": options.secret}}]

    pod = {
        "terminationGracePeriodSeconds": plan.grace_period_s,
        "containers": [container],
        "volumes": volumes,
    }
    if options.image_pull_secrets:
        pod["imagePullSecrets"] = [{"name": name} for name in options.image_pull_secrets]
    if options.service_account:
        pod["serviceAccountName"] = options.service_account
    return pod


def _scheduling_constraints(ray_labels: dict[str, str], has_gpus: bool) -> Tree:
    """Return the keys that put a pod on a Kubernetes node of which its Ray labels are true."""
    constraints: Tree = {}
    node_selector = {key: value for key, value in ray_labels.items() if not key.startswith("ray.io/")}
    if node_selector:
        constraints["nodeSelector"] = node_selector
    if has_gpus:
        constraints["tolerations"] = [{"key": _GPU_RESOURCE, "operator": "Exists", "effect": "NoSchedule"}]
    gpu_type = ray_labels.get(GPU_TYPE_LABEL)
    if gpu_type:
        constraints["affinity"] = {"nodeAffinity": _gpu_type_affinity(gpu_type)}
    return constraints


def _gpu_type_affinity(gpu_type: str) -> Tree:
    """Require a node that has this GPU type by any one of Ray's, GKE's or Karpenter's labels."""
    gke_names = _GKE_GPU_NAMES.get(gpu_type, [gpu_type.lower()])
    values_by_label = {
        GPU_TYPE_LABEL: [gpu_type],
        "cloud.google.com/gke-accelerator": [f"nvidia-{name}" for name in gke_names],
        "karpenter.k8s.aws/instance-gpu-name": [gpu_type.lower()],
    }
    terms = [
        {"matchExpressions": [{"key": label, "operator": "In", "values": values}]}
        for label, values in values_by_label.items()
    ]
    return {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}

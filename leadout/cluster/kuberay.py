"""Renders a RayService for KubeRay."""

import re
from dataclasses import dataclass

import ray
import yaml

from leadout.api.key_source import API_KEY_FILE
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
_KEY_FOLDER = "/etc/leadout-keys"
_KEY_FILE_NAME = "keys.yaml"
_REDIS_PASSWORD_KEY = "password"
# These keep Kubernetes' node autoscalers from evicting the head merely to tidy up.
_DO_NOT_EVICT = {
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    "karpenter.sh/do-not-disrupt": "true",
}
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


_ROUTER_POD_SIZE = PodSize(cpus=2, memory_gib=8)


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
    api_key_secret: str | None = None
    redis_address: str | None = None
    redis_secret: str | None = None

    def __post_init__(self) -> None:
        if self.redis_secret and not self.redis_address:
            raise StartupError("--redis-secret needs --redis-address.")
        # The address is printed, so a password must not hide in it.
        if self.redis_address and not re.fullmatch(r"(rediss?://)?[\w.-]+:\d+", self.redis_address):
            raise StartupError("--redis-address takes HOST:PORT. Put any password in a --redis-secret.")
        secrets = self.secret, self.api_key_secret, self.redis_secret, *self.image_pull_secrets
        names = self.namespace, self.model_volume, self.service_account, *secrets
        for name in names:
            if name and not re.fullmatch(r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?", name):
                raise StartupError(f"{name!r} is not a Kubernetes name, which has only a-z, 0-9, - and dots.")


def ray_service(plan: ClusterPlan, options: KubeRayOptions) -> Tree:
    """Build the RayService: the Serve config, and an autoscaling Ray cluster to run it on."""
    cluster = {
        "rayVersion": ray.__version__,
        "authOptions": {"mode": "token"},
        "enableInTreeAutoscaling": True,
        "autoscalerOptions": {"version": "v2", "idleTimeoutSeconds": IDLE_NODE_TIMEOUT_S},
        "headGroupSpec": _head_group(plan, options),
        "workerGroupSpecs": [_worker_group(plan, options, pool) for pool in plan.pools],
    }
    if options.redis_address:
        cluster["gcsFaultToleranceOptions"] = _gcs_fault_tolerance(options)

    spec: Tree = {
        "serveConfigV2": yaml.safe_dump(plan.system.tree, sort_keys=False, default_flow_style=None),
        "rayClusterDeletionDelaySeconds": plan.grace_period_s,
    }
    if plan.has_router_nodes:  # a stream ends with its proxy, so none should pass through the head's
        spec["excludeHeadPodFromServeSvc"] = True
    spec["rayClusterConfig"] = cluster
    return {
        "apiVersion": "ray.io/v1",
        "kind": "RayService",
        "metadata": _metadata(plan, options),
        "spec": spec,
    }


def router_disruption_budget(plan: ClusterPlan, options: KubeRayOptions) -> Tree:
    """Build a PodDisruptionBudget, so that draining nodes evicts only one Router's pod at a time."""
    num_pods = sum(pool.min_units for pool in plan.pools if pool.holds_routers)
    return {
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": _metadata(plan, options),
        # Kubernetes can work out `maxUnavailable` only for its own kinds of owner, which a RayCluster is not.
        "spec": {"minAvailable": max(num_pods - 1, 0), "selector": {"matchLabels": _router_pod_labels(plan)}},
    }


def pod_monitor(plan: ClusterPlan, options: KubeRayOptions) -> Tree:
    """Build a PodMonitor, with which the Prometheus Operator scrapes each `/metrics` through the head pod."""
    endpoints = []
    for model in plan.system.models:
        route_prefix = model.application.get("route_prefix") or "/"
        endpoints.append({"port": "serve", "path": f"{route_prefix.rstrip('/')}/metrics"})
    return {
        "apiVersion": "monitoring.coreos.com/v1",
        "kind": "PodMonitor",
        "metadata": _metadata(plan, options),
        "spec": {"selector": {"matchLabels": _head_pod_labels(plan)}, "podMetricsEndpoints": endpoints},
    }


def _gcs_fault_tolerance(options: KubeRayOptions) -> Tree:
    """Return the options by which the head keeps its state in Redis, so that a new head can take over."""
    fault_tolerance: Tree = {"redisAddress": options.redis_address}
    if options.redis_secret:
        reference = {"name": options.redis_secret, "key": _REDIS_PASSWORD_KEY}
        fault_tolerance["redisPassword"] = {"valueFrom": {"secretKeyRef": reference}}
    return fault_tolerance


def _metadata(plan: ClusterPlan, options: KubeRayOptions) -> Tree:
    metadata = {"name": plan.name}
    if options.namespace:
        metadata["namespace"] = options.namespace
    return metadata


def _head_pod_labels(plan: ClusterPlan) -> dict[str, str]:
    return {"app.kubernetes.io/instance": plan.name, "app.kubernetes.io/component": "router"}


def _router_pod_labels(plan: ClusterPlan) -> dict[str, str]:
    return {"app.kubernetes.io/instance": plan.name, "app.kubernetes.io/component": "router-worker"}


def _head_group(plan: ClusterPlan, options: KubeRayOptions) -> Tree:
    group = _group(plan, options, plan.head_labels, plan.head_resources, options.head_size)
    group["template"]["metadata"] = {"labels": _head_pod_labels(plan), "annotations": _DO_NOT_EVICT}
    group["template"]["spec"]["containers"][0]["ports"] = [
        {"name": "gcs-server", "containerPort": 6379},
        {"name": "dashboard", "containerPort": 8265},
        {"name": "serve", "containerPort": plan.system.http_options["port"]},
    ]
    return group


def _worker_group(plan: ClusterPlan, options: KubeRayOptions, pool: NodePool) -> Tree:
    """Build a worker group whose pods each hold one replica, so that its ranks are on one machine."""
    units_per_pod = pool.units_per_replica
    initial_pods, most_pods = pool.node_bounds(units_per_pod)
    scale = units_per_pod if pool.unit == "GPU" else 1
    size = PodSize(options.worker_size.cpus * scale, options.worker_size.memory_gib * scale)
    if pool.holds_routers:
        size = _ROUTER_POD_SIZE
    group = _group(plan, options, pool.labels, pool.node_resources(units_per_pod), size)

    if plan.has_router_nodes:  # then every worker has a proxy, and KubeRay probes the port of this name
        port = {"name": "serve", "containerPort": plan.system.http_options["port"]}
        group["template"]["spec"]["containers"][0]["ports"] = [port]
    if pool.holds_routers:
        group["template"]["metadata"] = {"labels": _router_pod_labels(plan)}
        group["template"]["spec"]["topologySpreadConstraints"] = _spread_constraints(_router_pod_labels(plan))
    return {
        "groupName": pool.name,
        "replicas": initial_pods,
        "minReplicas": _MIN_PODS,
        "maxReplicas": max(_MAX_PODS, most_pods),
        **group,
    }


def _spread_constraints(pod_labels: dict[str, str]) -> list[Tree]:
    """Ask Kubernetes to put these pods on different machines, and in different zones, where it can."""
    return [
        {
            "maxSkew": 1,
            "topologyKey": topology_key,
            "whenUnsatisfiable": "ScheduleAnyway",
            "labelSelector": {"matchLabels": pod_labels},
        }
        for topology_key in ("kubernetes.io/hostname", "topology.kubernetes.io/zone")
    ]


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
    volumes: list[Tree] = [{"name": "shared-mem", "emptyDir": shared_memory}]
    mounts = [{"name": "shared-mem", "mountPath": "/dev/shm"}]
    if options.model_volume:
        volumes.append({"name": "models", "persistentVolumeClaim": {"claimName": options.model_volume}})
        mounts.append({"name": "models", "mountPath": MODEL_FOLDER})

    environment = plan.environment(has_model_volume=bool(options.model_volume))
    if options.api_key_secret:  # as a file, since Kubernetes updates that in a running pod
        volumes.append({"name": "api-keys", "secret": {"secretName": options.api_key_secret}})
        mounts.append({"name": "api-keys", "mountPath": _KEY_FOLDER})
        environment[API_KEY_FILE] = f"{_KEY_FOLDER}/{_KEY_FILE_NAME}"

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

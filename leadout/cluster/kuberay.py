"""A RayService for KubeRay."""

import ray
import yaml

from leadout.cluster.placement import CARD_LABEL
from leadout.cluster.pools import (
    IDLE_NODE_S,
    MODEL_FOLDER,
    OBJECT_STORE_BYTES,
    SHARED_MEMORY_GIB,
    Fleet,
    NodePool,
)
from leadout.config import Tree

_CORES, _HEAD_GIB, _GIB_PER_CARD = 4, 16, 24
_GKE_NAMES = {
    "A100": ["tesla-a100", "a100-80gb"],
    "H100": ["h100-80gb", "h100-mega-80gb"],
    "H200": ["h200-141gb"],
}


def ray_service(fleet: Fleet, image: str, secret: str | None, volume: str | None) -> Tree:
    def group(labels: dict[str, str], resources: dict[str, int], cores: int, gib: int) -> Tree:
        environment = fleet.environment | ({"HF_HOME": MODEL_FOLDER} if volume else {})
        sizes = {
            "cpu": str(max(cores, resources.get("CPU", 0))),
            "memory": f"{max(gib, resources.get('memory', 0) >> 30) + SHARED_MEMORY_GIB}Gi",
            **({"nvidia.com/gpu": str(resources["GPU"])} if resources.get("GPU") else {}),
        }
        shared = {"emptyDir": {"medium": "Memory", "sizeLimit": f"{SHARED_MEMORY_GIB}Gi"}}
        volumes: Tree = {"shared-mem": ("/dev/shm", shared)}
        if volume:
            volumes["models"] = MODEL_FOLDER, {"persistentVolumeClaim": {"claimName": volume}}
        container = {
            "name": "ray",
            "image": image,
            "env": [{"name": key, "value": value} for key, value in environment.items()],
            **({"envFrom": [{"secretRef": {"name": secret}}]} if secret else {}),
            "resources": {"requests": sizes, "limits": sizes},
            "volumeMounts": [{"name": name, "mountPath": path} for name, (path, _) in volumes.items()],
        }
        pod = {
            "terminationGracePeriodSeconds": fleet.grace_s,
            "containers": [container],
            "volumes": [{"name": name, **source} for name, (_, source) in volumes.items()],
        }
        return {
            "labels": labels,
            "resources": {key: str(amount) for key, amount in resources.items()},
            "rayStartParams": {"object-store-memory": str(OBJECT_STORE_BYTES)},
            "template": {"spec": pod | _node_choice(labels, cards="nvidia.com/gpu" in sizes)},
        }

    def workers(pool: NodePool) -> Tree:
        """A pod for each replica, so that its ranks are on one machine."""
        (least, most), size = pool.nodes(pool.per_replica), pool.per_replica
        cards = size if pool.unit == "GPU" else 1
        counts = {"groupName": pool.name, "replicas": least, "minReplicas": least, "maxReplicas": most}
        return counts | group(pool.labels, pool.resources(size), _CORES * cards, _GIB_PER_CARD * cards)

    head = group(fleet.head_labels, fleet.head_resources, _CORES, _HEAD_GIB)
    ports = {"gcs-server": 6379, "dashboard": 8265, "serve": fleet.config.tree["http_options"]["port"]}
    head["template"]["spec"]["containers"][0]["ports"] = [
        {"name": name, "containerPort": port} for name, port in ports.items()
    ]
    return {
        "apiVersion": "ray.io/v1",
        "kind": "RayService",
        "metadata": {"name": fleet.name},
        "spec": {
            "serveConfigV2": yaml.safe_dump(fleet.config.tree, sort_keys=False, default_flow_style=None),
            "rayClusterDeletionDelaySeconds": fleet.grace_s,
            "rayClusterConfig": {
                "rayVersion": ray.__version__,
                "authOptions": {"mode": "token"},
                "enableInTreeAutoscaling": True,
                "autoscalerOptions": {"version": "v2", "idleTimeoutSeconds": IDLE_NODE_S},
                "headGroupSpec": head,
                "workerGroupSpecs": [*map(workers, fleet.pools)],
            },
        },
    }


def _node_choice(labels: dict[str, str], cards: bool) -> Tree:
    """Ray's labels describe a pod, and must be true of the machine under it."""
    choice: Tree = {}
    if selector := {key: value for key, value in labels.items() if not key.startswith("ray.io/")}:
        choice["nodeSelector"] = selector
    if cards:
        choice["tolerations"] = [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}]
    if card := labels.get(CARD_LABEL):
        spellings = {
            CARD_LABEL: [card],
            "cloud.google.com/gke-accelerator": [
                f"nvidia-{each}" for each in _GKE_NAMES.get(card, [card.lower()])
            ],
            "karpenter.k8s.aws/instance-gpu-name": [card.lower()],
        }
        terms = [
            {"matchExpressions": [{"key": key, "operator": "In", "values": values}]}
            for key, values in spellings.items()
        ]
        required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
        choice["affinity"] = {"nodeAffinity": required}
    return choice

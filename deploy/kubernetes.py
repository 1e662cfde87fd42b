"""Kubernetes manifests: Deployments for Redis, the broker and the workers, and a Job with a volume for the learner."""

import shlex
from typing import Any

import yaml

from rollmq.deploy.deployment_spec import ALIVE, BROKER_PORT, GRACE_SECONDS, REDIS_PORT, DeploymentSpec, secret_files

FILE = "kubernetes.yaml"
USER = 10001
PORTS = {"redis": {"redis": REDIS_PORT}, "broker": {"workers": BROKER_PORT, "learner": BROKER_PORT + 1}}


def steps(deployment: DeploymentSpec, file: str) -> list[str]:
    def secret(role: str) -> str:
        files = (f"--from-file={name}={deployment.keys}/{name}" for name in secret_files(role))
        return shlex.join(["kubectl", "create", "secret", "generic", f"{deployment.name}-{role}", *files])

    return [*map(secret, ("redis", "broker", "learner", "worker")), f"kubectl apply -f {file}"]


def render(deployment: DeploymentSpec) -> str:
    commands = deployment.in_containers(f"{deployment.name}-redis", f"{deployment.name}-broker")
    pods = {role: _pod(deployment, role, words) for role, words in commands.items()}
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "10Gi"}}}
    objects = [_object(deployment, "v1", "PersistentVolumeClaim", "runs", claim)]
    for role, ports in PORTS.items():
        listed = [{"name": name, "port": port} for name, port in ports.items()]
        objects.append(
            _object(deployment, "v1", "Service", role, {"selector": _labels(deployment, role), "ports": listed})
        )
    for role in ("redis", "broker", "worker"):
        # Two of Redis, or of a broker, behind one name would split the run.
        size = (
            {"replicas": deployment.workers} if role == "worker" else {"replicas": 1, "strategy": {"type": "Recreate"}}
        )
        spec = size | {"selector": {"matchLabels": _labels(deployment, role)}, "template": pods[role]}
        objects.append(_object(deployment, "apps/v1", "Deployment", role, spec))
    rules = [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [2]}},  # wrong usage stays wrong
    ]
    job = {"backoffLimit": 20, "podFailurePolicy": {"rules": rules}, "template": pods["learner"]}
    return yaml.safe_dump_all([*objects, _object(deployment, "batch/v1", "Job", "learner", job)], sort_keys=False)


def _labels(deployment: DeploymentSpec, role: str) -> dict[str, str]:
    return {"app.kubernetes.io/instance": deployment.name, "app.kubernetes.io/component": role}


def _object(deployment: DeploymentSpec, version: str, kind: str, role: str, spec: dict[str, Any]) -> dict[str, Any]:
    metadata = {"name": f"{deployment.name}-{role}", "labels": _labels(deployment, role)}
    return {"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec}


def _pod(deployment: DeploymentSpec, role: str, command: list[str]) -> dict[str, Any]:
    def probe(failures: int) -> dict[str, Any]:
        port = min(PORTS[role].values()) if role in PORTS else None
        check: dict[str, Any] = {"tcpSocket": {"port": port}} if port else {"exec": {"command": list(ALIVE)}}
        return check | {"periodSeconds": 5, "timeoutSeconds": 5, "failureThreshold": failures}

    volumes: dict[str, Any] = {"keys": {"secret": {"secretName": f"{deployment.name}-{role}", "defaultMode": 0o440}}}
    volumes["tmp"] = {"emptyDir": {}}
    cpus, memory = deployment.limits(role)
    limits = {"cpu": str(cpus), "memory": f"{memory}Mi"}
    if role == "learner":
        volumes["runs"] = {"persistentVolumeClaim": {"claimName": f"{deployment.name}-runs"}}
        limits |= {"nvidia.com/gpu": "1"} if deployment.gpu else {}
    container = {
        "name": role,
        "image": deployment.image(role),
        "imagePullPolicy": "IfNotPresent",
        "command": command,
        "resources": {"limits": limits},
        "startupProbe": probe(120),
        "livenessProbe": probe(6),
        "readinessProbe": probe(3),
        "volumeMounts": [{"name": name, "mountPath": f"/{name}"} for name in volumes],
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }
    user = {"runAsNonRoot": True, "runAsUser": USER, "fsGroup": USER, "seccompProfile": {"type": "RuntimeDefault"}}
    spec = {
        "restartPolicy": "Never" if role == "learner" else "Always",
        "terminationGracePeriodSeconds": GRACE_SECONDS,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "shareProcessNamespace": True,  # gives the pod an init, which reaps what a crashed env leaves
        "securityContext": user,
        "containers": [container],
        "volumes": [{"name": name} | source for name, source in volumes.items()],
    }
    return {"metadata": {"labels": _labels(deployment, role)}, "spec": spec}

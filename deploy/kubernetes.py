"""Kubernetes manifests: Deployments for Redis, the broker and the workers, and a Job with a volume for the learner."""

import shlex
from typing import Any

import yaml

from rollmq.deploy.deployment_spec import ALIVE, BROKER_PORT, GRACE_SECONDS, REDIS_PORT, DeploymentSpec, Part

FILE = "kubernetes.yaml"
USER = 10001
PORTS = {"redis": {"redis": REDIS_PORT}, "broker": {"workers": BROKER_PORT, "learner": BROKER_PORT + 1}}


def steps(deployment: DeploymentSpec, file: str) -> list[str]:
    create, lines = ["kubectl", "create", "secret", "generic"], []
    for role in dict.fromkeys(part.role for part in deployment.parts):
        files = (f"--from-file={name}={path}" for name, path in deployment.secret_files(role).items())
        lines.append(shlex.join([*create, f"{deployment.name}-{role}", *files]))
    for variable in deployment.secret_variables("learner"):  # through a pipe, because a command line is public
        words = [*create, _secret_of(deployment, variable), "--from-file=value=/dev/stdin"]
        lines.append(f'printf %s "${variable}" | {shlex.join(words)}')
    return [*lines, f"kubectl apply -f {file}"]


def render(deployment: DeploymentSpec) -> str:
    *servers, learner = deployment.parts
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "10Gi"}}}
    objects = [_object(deployment, "v1", "PersistentVolumeClaim", "runs", claim)]
    for part in deployment.parts:
        if ports := deployment.client_ports if part == learner else PORTS.get(part.role):
            listed = [{"name": name, "port": port} for name, port in ports.items()]
            service = {"selector": _labels(deployment, part.name), "ports": listed}
            objects.append(_object(deployment, "v1", "Service", part.name, service))
    for part in servers:
        # Two of Redis, or of a broker, behind one name would split the run.
        spec: dict[str, Any] = {"replicas": 1, "strategy": {"type": "Recreate"}}
        if part.role == "worker":
            spec = {"replicas": deployment.workers // deployment.ranks}
        spec |= {"selector": {"matchLabels": _labels(deployment, part.name)}, "template": _pod(deployment, part)}
        objects.append(_object(deployment, "apps/v1", "Deployment", part.name, spec))
    rules = [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [2]}},  # wrong usage stays wrong
    ]
    job = {"backoffLimit": 20, "podFailurePolicy": {"rules": rules}, "template": _pod(deployment, learner)}
    return yaml.safe_dump_all([*objects, _object(deployment, "batch/v1", "Job", "learner", job)], sort_keys=False)


def _secret_of(deployment: DeploymentSpec, variable: str) -> str:
    return f"{deployment.name}-{variable.removeprefix('ROLLMQ_').lower().replace('_', '-')}"


def _labels(deployment: DeploymentSpec, component: str) -> dict[str, str]:
    return {"app.kubernetes.io/instance": deployment.name, "app.kubernetes.io/component": component}


def _object(deployment: DeploymentSpec, version: str, kind: str, name: str, spec: dict[str, Any]) -> dict[str, Any]:
    metadata = {"name": f"{deployment.name}-{name}", "labels": _labels(deployment, name)}
    return {"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec}


def _pod(deployment: DeploymentSpec, part: Part) -> dict[str, Any]:
    role = part.role

    def probe(failures: int) -> dict[str, Any]:
        port = min(PORTS[role].values()) if role in PORTS else None
        check: dict[str, Any] = {"tcpSocket": {"port": port}} if port else {"exec": {"command": list(ALIVE)}}
        return check | {"periodSeconds": 5, "timeoutSeconds": 5, "failureThreshold": failures}

    volumes: dict[str, Any] = {"keys": {"secret": {"secretName": f"{deployment.name}-{role}", "defaultMode": 0o440}}}
    volumes["tmp"] = {"emptyDir": {}}
    cpus, memory, gpus = deployment.resources(role)
    limits = {"cpu": str(cpus), "memory": f"{memory}Mi"} | ({"nvidia.com/gpu": str(gpus)} if gpus else {})
    if role == "learner":
        volumes["runs"] = {"persistentVolumeClaim": {"claimName": f"{deployment.name}-runs"}}
    if gpus > 1:
        volumes["shm"] = {"emptyDir": {"medium": "Memory", "sizeLimit": "1Gi"}}  # for NCCL
    variables = [
        {"name": name, "valueFrom": {"secretKeyRef": {"name": _secret_of(deployment, name), "key": "value"}}}
        for name in deployment.secret_variables(role)
    ]
    container = {
        "name": role,
        "image": deployment.image(role),
        "imagePullPolicy": "IfNotPresent",
        "command": deployment.in_container(part, f"{deployment.name}-"),
        **({"env": variables} if variables else {}),
        "resources": {"limits": limits},
        "startupProbe": probe(120),
        "livenessProbe": probe(6),
        "readinessProbe": probe(3),
        "volumeMounts": [{"name": name, "mountPath": "/dev/shm" if name == "shm" else f"/{name}"} for name in volumes],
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
    return {"metadata": {"labels": _labels(deployment, part.name)}, "spec": spec}

"""A Compose file."""

from typing import Any

import yaml

from rollmq.deploy.deployment_spec import ALIVE, BROKER_PORT, GRACE_SECONDS, REDIS_PORT, DeploymentSpec, secret_files

FILE = "compose.yaml"


def steps(deployment: DeploymentSpec, file: str) -> list[str]:
    return [f"ROLLMQ_UID=$(id -u) docker compose -f {file} up"]


def render(deployment: DeploymentSpec) -> str:
    services = {
        role: _service(deployment, role, words) for role, words in deployment.in_containers("redis", "broker").items()
    }
    services["worker"]["deploy"]["replicas"] = deployment.workers
    services["learner"]["volumes"] = ["runs:/runs"]
    if deployment.gpu:
        services["learner"]["deploy"]["resources"]["reservations"] = {
            "devices": [{"count": 1, "capabilities": ["gpu"]}]
        }
    folder = deployment.keys.replace("$", "$$")
    secrets = {name: {"file": f"{folder}/{name}"} for role in services for name in secret_files(role)}
    document = {"name": deployment.name, "services": services, "secrets": secrets, "volumes": {"runs": {}}}
    return yaml.safe_dump(document, sort_keys=False)


def _service(deployment: DeploymentSpec, role: str, command: list[str]) -> dict[str, Any]:
    (cpus, memory), port = deployment.limits(role), {"redis": REDIS_PORT, "broker": BROKER_PORT}.get(role)
    probe = ["bash", "-c", f": </dev/tcp/127.0.0.1/{port}"] if port else ALIVE
    return {
        "image": deployment.image(role),
        "command": command,
        "user": "${ROLLMQ_UID:-1000}",  # Compose mounts a secret as it is, so this must be its owner
        "init": True,
        "read_only": True,
        "tmpfs": ["/tmp"],
        "cap_drop": ["ALL"],
        "secrets": [{"source": name, "target": f"/keys/{name}"} for name in secret_files(role)],
        "restart": "on-failure:20" if role == "learner" else "on-failure",
        "stop_grace_period": f"{GRACE_SECONDS}s",
        "healthcheck": {"test": ["CMD", *probe], "interval": "20s", "start_period": "5m"},
        "deploy": {"resources": {"limits": {"cpus": str(cpus), "memory": f"{memory}M"}}},
    }

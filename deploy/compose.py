"""A Compose file."""

from typing import Any

import yaml

from rollmq.deploy.deployment_spec import ALIVE, BROKER_PORT, GRACE_SECONDS, REDIS_PORT, DeploymentSpec, Part

FILE = "compose.yaml"


def steps(deployment: DeploymentSpec, file: str) -> list[str]:
    return [f"ROLLMQ_UID=$(id -u) docker compose -f {file} up"]


def render(deployment: DeploymentSpec) -> str:
    services = {part.name: _service(deployment, part) for part in deployment.parts}
    for part in deployment.parts_of("worker"):
        services[part.name]["deploy"]["replicas"] = deployment.workers // deployment.ranks
    learner = services["learner"]
    learner["volumes"] = ["runs:/runs"]
    if deployment.listeners:
        learner["ports"] = [f"{deployment.listeners[name]}:{port}" for name, port in deployment.client_ports.items()]
    if deployment.resources("learner").gpus > 1:
        learner["shm_size"] = "1gb"  # for NCCL
    files = {name: path for part in deployment.parts for name, path in deployment.secret_files(part.role).items()}
    secrets = {name: {"file": path.replace("$", "$$")} for name, path in files.items()}
    document = {"name": deployment.name, "services": services, "secrets": secrets, "volumes": {"runs": {}}}
    return yaml.safe_dump(document, sort_keys=False)


def _service(deployment: DeploymentSpec, part: Part) -> dict[str, Any]:
    role = part.role
    (cpus, memory, gpus), port = deployment.resources(role), {"redis": REDIS_PORT, "broker": BROKER_PORT}.get(role)
    probe = ["bash", "-c", f": </dev/tcp/127.0.0.1/{port}"] if port else ALIVE
    resources: dict[str, Any] = {"limits": {"cpus": str(cpus), "memory": f"{memory}M"}}
    if gpus:
        resources["reservations"] = {"devices": [{"count": gpus, "capabilities": ["gpu"]}]}
    variables = deployment.secret_variables(role)
    return {
        "image": deployment.image(role),
        "command": deployment.in_container(part),
        **({"environment": variables} if variables else {}),
        "user": "${ROLLMQ_UID:-1000}",  # Compose mounts a secret as it is, so this must be its owner
        "init": True,
        "read_only": True,
        "tmpfs": ["/tmp"],
        "cap_drop": ["ALL"],
        "secrets": [{"source": name, "target": f"/keys/{name}"} for name in deployment.secret_files(role)],
        "restart": "on-failure:20" if role == "learner" else "on-failure",
        "stop_grace_period": f"{GRACE_SECONDS}s",
        "healthcheck": {"test": ["CMD", *probe], "interval": "20s", "start_period": "5m"},
        "deploy": {"resources": resources},
    }

"""The images of deploy/Dockerfile, built by buildah on a base from debootstrap. Run with `-m engines`, as root."""

import ast
import json
import os
import shutil
import ssl
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import yaml

import rollmq
from rollmq._cli.commands.deploy import deploy
from support.paths import ROOT
from support.programs import output, run

pytestmark = [pytest.mark.engines, pytest.mark.timeout(1800), pytest.mark.xdist_group("images")]
RUN = {"envs": 4, "horizon": 32, "iterations": 20, "workers": 1, "engine": "native"}
INSTALL = ["apt-get", "install", "--yes", "--quiet", "--no-install-recommends"]


@pytest.fixture(scope="module")
def store():
    """buildah keeps its images in a folder of the tests, and needs neither a daemon nor an OCI runtime."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        places = f'graphroot = "{folder}/images"\nrunroot = "{folder}/run"'
        Path(folder, "storage.conf").write_text(f'[storage]\ndriver = "overlay"\n{places}\n')
        patch.setenv("CONTAINERS_STORAGE_CONF", f"{folder}/storage.conf")
        patch.setenv("BUILDAH_ISOLATION", "chroot")
        yield Path(folder)
        run("buildah", "rm", "--all")
        run("umount", f"{folder}/images/overlay")  # which buildah leaves mounted if it is interrupted


def pip_settings():
    """Where this machine's pip gets packages from."""
    listed = (line.partition("=") for line in output(sys.executable, "-m", "pip", "config", "list").splitlines())
    found = {key.rpartition(".")[2]: ast.literal_eval(value) for key, _, value in listed}
    return {name: found[name] for name in ("index-url", "find-links") if name in found}


@pytest.fixture(scope="module")
def bases(store):
    """`base` has Python, and `compiler` can also build the kernels."""
    output("debootstrap", "--variant=minbase", "bookworm", root := store / "debian")
    shutil.copy(ssl.get_default_verify_paths().cafile, root / "etc/pip.pem")
    settings = pip_settings() | {"cert": "/etc/pip.pem"}
    (root / "etc/pip.conf").write_text("[global]\n" + "".join(f"{key} = {value}\n" for key, value in settings.items()))
    box = output("buildah", "from", "scratch").strip()
    output("buildah", "add", box, root, "/")
    output("buildah", "config", "--env", "PATH=/usr/sbin:/usr/bin:/sbin:/bin", box)
    for image, packages in {"base": ["python3-venv"], "compiler": ["gcc", "libc6-dev", "python3-dev"]}.items():
        output("buildah", "run", box, *INSTALL, *packages)
        output("buildah", "commit", box, image)
    output("buildah", "rm", box)


def build(target, build_image="compiler"):
    arguments = ["--build-arg=BASE_IMAGE=localhost/base", f"--build-arg=BUILD_IMAGE=localhost/{build_image}"]
    wheels = [f"--volume={path}:{path}:ro" for path in pip_settings().get("find-links", "").split() if path[0] == "/"]
    names = [f"--file={ROOT}/deploy/Dockerfile", f"--target={target}", f"--tag=rollmq-{target}"]
    return ["buildah", "build", "--pull-never", *names, *arguments, *wheels, ROOT]


def container(image, *options):
    return output("buildah", "from", "--pull-never", *options, image).strip()


@pytest.fixture(scope="module")
def images(bases):
    for target in ("worker", "learner"):
        output(*build(target))


def test_an_image_without_the_kernels_is_not_built(bases):
    done = run(*build("worker", build_image="base"))
    assert done.returncode and "The kernels were not built" in done.stderr


def test_the_workers_image_has_no_torch_and_no_root(images):
    code = "import importlib.util, os; print(os.getuid(), importlib.util.find_spec('torch'))"
    assert output("buildah", "run", container("rollmq-worker"), "python", "-c", code).split() == ["10001", "None"]


@pytest.mark.parametrize("engine", ["native", "torch"])
def test_the_images_train_with_the_commands_of_the_compose_file(engine, images, hosts, keys):
    deploy("compose", "CartPole-v1", settings := RUN | {"engine": engine})
    services = yaml.safe_load(Path("compose.yaml").read_text())["services"]
    hosts.connect(*services)
    names = [f"--add-host={name}:{address}" for name, address in hosts.addresses.items()]
    Path("runs").mkdir()
    os.chown("runs", 10001, 10001)

    def inside(name):
        service, (secret,) = services[name], services[name]["secrets"]
        os.chown(key := keys / secret["source"], 10001, 10001)
        mounts = {key: secret["target"], Path("runs"): "/runs"}
        volumes = [f"--volume={source.absolute()}:{target}" for source, target in mounts.items()]
        return ["buildah", "run", *volumes, container(service["image"], *names), *service["command"]]

    hosts.start("redis", "redis-server", keys / "redis.conf", "--dir", keys)  # its own image is in a registry
    for name in ("broker", "worker"):
        hosts.start(name, *inside(name), stdin=subprocess.DEVNULL)
    summary = json.loads(output(*hosts.on("learner"), *inside("learner")).splitlines()[-1])
    assert summary["steps"] == 4 * 32 * 20 and summary["bit_exact"]
    if engine == "native":  # torch's bits depend on the releases of torch and ONNX Runtime
        assert summary["weights_sha256"] == rollmq.train("CartPole-v1", out="local", **settings).weights_sha256

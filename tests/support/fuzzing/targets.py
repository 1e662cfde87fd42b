"""Each target gathers sound samples, and returns a function that damages one of them and has it read."""

import contextlib
import functools
import json

import gymnasium
import msgspec
import numpy as np
import onnx
import safetensors.numpy
from gymnasium import spaces as gym

import rollmq
from rollmq._api.loaded_policy import LoadedPolicy
from rollmq.learner.export.torch_serialisation import TorchDeserialiser
from rollmq.schemas.env_arguments import decode_arguments
from rollmq.schemas.errors import Error
from rollmq.schemas.policy_file import MLP_PREFIX, TORCH_PREFIX
from rollmq.schemas.rows import PolicyLayouts, policy_layouts
from rollmq.schemas.spaces.gymnasium_spaces import format_spaces
from rollmq.schemas.spaces.spaces_file import read_spaces, write_spaces
from rollmq.schemas.wire import client_protocol, data_messages, messages, plain_values, step_messages
from rollmq.schemas.wire.run_spec import RunSpec
from rollmq.workers.gateway.rllink import RllinkSession
from rollmq.workers.inference.loading import load_network
from rollmq.workers.inference.policy_runner import PolicyRunner
from support.envs.single_agent import NESTED
from support.fuzzing.damage import damaged_bytes, damaged_json, damaged_msgpack
from support.gateway import enter, new_tracker, taken
from support.memory_fleet import MemorySampler
from support.paths import FIXTURES

VARYING = gym.Dict(name=gym.Text(5), seen=gym.Sequence(gym.Box(0, 1, (2,))), place=gym.Discrete(3))
GENERATORS = np.random.MT19937, np.random.PCG64, np.random.Philox, np.random.SFC64
ARGUMENTS = {"a": (1, {2}), "b": np.ones((2, 2)), "c": np.int8(1), "d": b"x", "e": {1: 2**70}, "f": 1j}


class Sampled(gymnasium.Env):
    """Its observations are samples of its space."""

    def __init__(self, varying=False, **_):
        self.observation_space = VARYING if varying else NESTED
        self.action_space = gym.Discrete(3) if varying else NESTED

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self._obs(), {}

    def step(self, action):
        self.steps += 1
        return self._obs(), 1.0, self.steps == 3, False, {"size": np.ones(2), "is_success": True}

    def _obs(self):
        self.observation_space.seed(self.steps)
        return self.observation_space.sample()


@functools.cache
def recorded(varying, compress="none"):
    """The control messages and the data messages of a short run, and its layouts."""
    arguments = ARGUMENTS | {"varying": varying}
    sampler, sent = MemorySampler(Sampled, envs=2, env_args=arguments, info_keys=("size",), compress=compress), []
    post = sampler.fleet.post
    sampler.fleet.post = lambda to, data: sent.append(data) or post(to, data)
    sampler.publish(tasks=[{"goal": 1}])
    sampler.collect(8)
    control, data = ([one for one in sent if isinstance(one, kind)] for kind in (bytes, list))
    return control, data, sampler.fleet.coordinator.membership.layouts


def control_messages():
    stored = msgspec.msgpack.decode((FIXTURES / "wire-1.msgpack").read_bytes())["messages"]
    samples = [*stored, *recorded(False)[0], *recorded(True)[0]]

    def feed(rng):
        message = messages.decode(damaged_json(rng.choice(samples), rng))
        if spec := getattr(message, "spec", None):
            decode_arguments(spec.env_args)
        if spaces := getattr(message, "spaces", None):
            layouts = policy_layouts(spaces, RunSpec(slots=1))
            format_spaces(spaces)
            assert all(one.obs.feature_width >= 0 < one.action.params_width for one in layouts)

    return feed


def data_messages_():
    samples = [recorded(*case)[1:] for case in [(False,), (True,), (False, "lz4"), (True, "zstd")]]

    def feed(rng):
        sent, layouts = rng.choice(samples)
        frames = list(rng.choice(sent))
        index = rng.randrange(len(frames))
        frames[index] = damaged_bytes(frames[index], rng) if index else damaged_json(frames[0], rng)
        if rng.random() < 0.02:
            frames = rng.choices(frames, k=rng.randint(1, 5))
        for rows in data_messages.decode_rows(data_messages.decode_header(frames), frames, layouts):
            assert {len(column) for column in (*rows.columns.values(), *rows.obs, *rows.action)} == {len(rows)}

    return feed


def a_learners_messages():
    """One message is damaged on its way to a running learner, which must then give a batch or an error."""

    def feed(rng):
        sampler, kind = MemorySampler("CartPole-v1", envs=2), rng.choice([bytes, list])
        post, skipped = sampler.fleet.post, rng.randrange(2)

        def post_damaged(to, data):
            nonlocal skipped
            if to == "learner" and isinstance(data, kind) and (skipped := skipped - 1) == -1:
                header = damaged_json(data if kind is bytes else data[0], rng)
                data = header if kind is bytes else [header, *data[1:]]
            return post(to, data)

        sampler.fleet.post = post_damaged
        with contextlib.suppress(TimeoutError):  # the fleet in memory does not replace a worker that was refused
            for _ in range(3):
                sampler.collect(8, timeout=6)

    return feed


def step_messages_():
    stored = msgspec.msgpack.decode((FIXTURES / "steps-1.msgpack").read_bytes())
    values = [ARGUMENTS, NESTED, VARYING, np.array([{}, None]), np.array(["a"])]
    values += [np.random.Generator(kind(0)) for kind in GENERATORS]
    for space in (NESTED, VARYING):
        space.seed(0)
    values = list(map(plain_values.encode, values))

    def request(data):
        for call in step_messages.decode_request(data).calls:
            (step_messages.decode_replay if call.kind == "restore" else plain_values.decode)(call.argument)

    def reply(data):
        for answer in step_messages.decode_reply(data).answers:
            for data in filter(None, [answer.value, *(outcome.info for outcome in answer.outcomes)]):
                plain_values.decode(data)

    samples = [(request, stored["request"]), (reply, stored["reply"]), *((plain_values.decode, one) for one in values)]

    def feed(rng):
        read, data = rng.choice(samples)
        if isinstance(value := read(damaged_msgpack(data, rng)), np.random.Generator):
            value.random(2)

    return feed


def check_rows(tracker):
    batch = taken(tracker)
    assert all(np.isfinite(batch[name]).all() for name in ("obs", "next_obs", "reward", "logp"))
    assert set(batch["action"].tolist()) <= {0, 1, 2}


def clients_events():
    about = {"episode": "e", "agent": "A"}
    events = [
        {"do": "start", "episode": "e", "training": True, "began": [0, 0]},
        {"do": "act", "obs": [0, 1], "mask": [1, 0, 1], **about},
        {"do": "reward", "reward": 1.0, **about},
        {"do": "act", "obs": [0.0, 1.0], "action": 1, "logp": -1.0, "version": 1, "state": [], **about},
        {"do": "reward", "reward": 1.0, **about},
        {"do": "end", "obs": [0, 1], "truncated": True, **about},
        {"do": "end", "episode": "e"},
    ]
    request = {"type": "EVENTS", "number": 1, "events": events}
    samples = [json.dumps(one).encode() for one in [request] * 9 + [{"type": "HELLO", "protocol": 1, "client": "c"}]]

    def feed(rng):
        tracker, request = new_tracker(True), client_protocol.parse_request(damaged_json(rng.choice(samples), rng))
        try:
            enter(
                tracker, *(client_protocol.parse(raw, client_protocol.Event) for raw in getattr(request, "events", ()))
            )
        finally:
            check_rows(tracker)

    return feed


def rllink():
    chunk = {"obs": [[0, 0], [0.0, 1.0], [1, 1]], "actions": [1, 2], "rewards": [1.0, 1.0]}
    last = chunk | {"obs": chunk["obs"][::-1], "is_terminated": True}
    extras = [{}, {"action_logp": [0.0, -1.0]}, {"action_dist_inputs": [[0.0] * 3] * 2}]
    samples = [json.dumps({"type": "EPISODES", "episodes": [chunk | one, last | one]}).encode() for one in extras]

    def feed(rng):
        link = RllinkSession(tracker := new_tracker())
        try:
            for raw in getattr(client_protocol.parse_request(damaged_json(rng.choice(samples), rng)), "episodes", ()):
                if steps := link.check(client_protocol.parse(raw, client_protocol.Chunk)):
                    list(link.enter(steps))
        finally:
            check_rows(tracker)

    return feed


def spaces_files():
    reports = [messages.decode(data) for varying in (False, True) for data in recorded(varying)[0]]
    samples = [json.dumps(write_spaces(one.spaces)).encode() for one in reports if getattr(one, "spaces", None)]

    def feed(rng):
        try:
            value = msgspec.json.decode(damaged_json(rng.choice(samples), rng))
        except (ValueError, RecursionError, msgspec.DecodeError):
            raise Error("not JSON") from None
        format_spaces(read_spaces(value))

    return feed


def published(recurrent=None, **settings):
    """A built-in policy as workers get it, and the layouts of its run."""
    sampler = MemorySampler(Sampled, envs=1, **settings)
    sampler.publish(seeded_policy(recurrent))
    sampler.collect(1)
    (graph,) = sampler.fleet.graphs.values()
    return graph, sampler.fleet.coordinator.membership.layouts[0]


def seeded_policy(recurrent):
    import torch

    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return rollmq.Policy(NESTED, NESTED, hidden=(4,), recurrent=recurrent)


def act(network, layouts):
    runner, keys = PolicyRunner(layouts, [network]), np.arange(2, dtype=np.uint64)
    state, noise = np.zeros((2, runner.state_width), np.float32), runner.slot_noise(keys, keys, False)
    obs = [
        np.broadcast_to(np.clip(leaf.empty(2), leaf.low, leaf.high), (2, *leaf.shape)).copy()
        for leaf in layouts.obs.leaves
    ]
    assert runner.choose(obs, noise, False, None, state).params.shape == (2, layouts.action.params_width)


def mlp_policies():
    graph, layouts = published(engine="native")
    assert graph.startswith(MLP_PREFIX)
    return lambda rng: act(load_network(MLP_PREFIX + damaged_msgpack(graph[len(MLP_PREFIX) :], rng)), layouts)


def onnx_policies():
    files = ["policy-2-critic-only.onnx", "policy-3-varying.onnx", "run-1/policy.onnx", "run-1-box/policy.onnx"]
    samples = [(FIXTURES / name).read_bytes() for name in files] + [published("gru", engine="torch")[0]]

    def feed(rng):
        model, choice = onnx.load_from_string(graph := rng.choice(samples)), rng.random()
        if choice < 0.7:
            (entry,) = (one for one in model.metadata_props if one.key == "rollmq")
            entry.value = damaged_json(entry.value.encode(), rng).decode(errors="replace")
        elif choice < 0.8:  # an input or an output gets another name or place
            old, new = (
                rng.choice([*model.graph.input, *model.graph.output]).name,
                rng.choice(["x", "obs_99", "obs_-1", "state"]),
            )
            for one in (*model.graph.input, *model.graph.output):
                one.name = new if one.name == old else one.name
            for names in (names for node in model.graph.node for names in (node.input, node.output)):
                names[:] = [new if name == old else name for name in names]
            model.graph.output.reverse()
        policy = LoadedPolicy(model.SerializeToString() if choice < 0.8 else damaged_bytes(graph, rng))
        act(policy._network, PolicyLayouts(policy._spaces))

    return feed


def torch_policies():
    samples = [published(recurrent, worker_device="cpu") for recurrent in (None, "gru")]

    def feed(rng):
        graph, layouts = rng.choice(samples)
        data = graph.removeprefix(TORCH_PREFIX)
        if rng.random() < 0.7:
            arrays = safetensors.numpy.load(data)
            label = damaged_msgpack(arrays["rollmq/label"].tobytes(), rng)
            data = safetensors.numpy.save(
                dict(sorted(arrays.items())) | {"rollmq/label": np.frombuffer(label, np.uint8)}
            )
        else:
            data = damaged_bytes(data, rng)
        act(TorchDeserialiser("cpu", None)(TORCH_PREFIX + data), layouts)

    return feed


TARGETS = {
    "control messages": control_messages,
    "data messages": data_messages_,
    "messages to a running learner": a_learners_messages,
    "step messages": step_messages_,
    "clients' events": clients_events,
    "RLlink": rllink,
    "spaces files": spaces_files,
    "MLP policies": mlp_policies,
    "ONNX policies": onnx_policies,
    "torch policies": torch_policies,
}

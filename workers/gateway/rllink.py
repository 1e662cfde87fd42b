"""RLlink's JSON dialect, for one connection. No I/O."""

import base64
import functools
import gzip
import itertools
import math
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollmq.schemas.errors import Error, ProtocolError
from rollmq.schemas.policy_file import Network
from rollmq.schemas.spaces.json_values import read_value
from rollmq.schemas.spaces.layout import Arrays
from rollmq.schemas.spaces.leaves import Leaf
from rollmq.schemas.wire.client_protocol import Chunk, Start, frame_limit
from rollmq.workers.gateway.client_state import ClientState
from rollmq.workers.gateway.episode_tracker import EpisodeTracker, Key, LoggedAction
from rollmq.workers.gateway.transition import EarlierSteps

INPUT = "onnx::Gemm_0"  # Ray's own client has this name built in
LEAST_FILE_BYTES = 1 << 18  # and reads its temporary file before flushing it, so the file must outgrow the buffer
MAX_UNFINISHED = 1024
FLOAT_BYTES = len("-1.2345678901234567e-100, ")
CHUNK_BYTES = 400  # of a chunk's keys, and of one step's reward and log-probability
MAX_PIECE = 64  # steps that are entered, cut and dropped together


@dataclass(frozen=True)
class CheckedChunk:
    """A chunk that has passed its checks."""

    chunk: Chunk
    obs: np.ndarray
    actions: Arrays
    logps: list[Any]
    version: int | None


class RllinkSession:
    """Chunks name neither episode nor version. One that starts on the last observation of another continues it."""

    def __init__(self, tracker: EpisodeTracker, label: str = "RLlink") -> None:
        self._tracker, self._client, self._ids = tracker, ClientState(secrets.token_hex(8), label), itertools.count()
        self._unfinished: dict[int, Key] = {}
        self._version: int | None = None

    def config(self) -> dict[str, Any]:
        # When a batch is full, each client's chunk under way is lost, so chunks are a small part of a batch.
        steps = max(min(self._tracker.order.stream // 16, 512, self._steps_that_fit()), 1)
        return {"type": "SET_CONFIG", "env_steps_per_sample": steps, "force_on_policy": self._tracker.spec.pause}

    def _steps_that_fit(self) -> int:
        """In one request, even if each step is an episode of its own, and so has two observations."""
        layouts = self._tracker.layouts[0]
        obs, action = (sum(map(_text_bytes, layout.leaves)) for layout in (layouts.obs, layouts.action))
        step = 2 * obs + action + FLOAT_BYTES * layouts.action.params_width + CHUNK_BYTES
        return frame_limit(self._tracker.spaces) // step

    def state(self) -> dict[str, Any]:
        self._check_spaces()
        if not (network := self._tracker.runners[0][0].network):
            raise ProtocolError("the learner has published no policy")
        if network.info.state:
            raise ProtocolError("RLlink cannot run a recurrent policy. Use rollmq.Client")
        self._version = self._tracker.order.version
        return {"type": "SET_STATE", "weights_seq_no": self._version, "onnx_file": _packed(network)}

    def _check_spaces(self) -> None:
        obs = self._tracker.layouts[0].obs
        if self._tracker.spaces.multi_agent or obs.space.children or obs.varies:
            raise ProtocolError("RLlink's own messages are for one agent whose observation is one array")

    def check(self, chunk: Chunk) -> CheckedChunk | None:
        self._check_spaces()
        if not (count := len(chunk.rewards)):
            return None
        layouts = self._tracker.layouts[0]
        (obs,) = read_value(layouts.obs, chunk.obs, count + 1)
        actions = read_value(layouts.action, chunk.actions, count)
        return CheckedChunk(chunk, obs, actions, self._logps(chunk, actions), self._version)

    def enter(self, steps: CheckedChunk) -> Iterator[None]:
        """It yields after each piece, so that others may be served meanwhile."""
        tracker, chunk, obs, logps = self._tracker, steps.chunk, steps.obs, steps.logps
        episode = tracker.find(key := self._episode_at(obs[0]))
        # Without log-probabilities, or with a recurrent state to keep, the policy has to run on each step.
        size = (
            1 if logps[0] is None or tracker.runners[0][0].state_width else min(MAX_PIECE, tracker.row_queue.cut_rows)
        )
        for first in range(0, len(logps), size):
            last = min(first + size, len(logps)) - 1
            span, action = slice(first, last), [array[last] for array in steps.actions]
            earlier_actions = [array[span] for array in steps.actions]
            earlier = EarlierSteps([obs[span]], earlier_actions, logps[span], chunk.rewards[span])
            tracker.log(
                episode, "", [obs[last]], None, LoggedAction(action, logps[last], steps.version, earlier=earlier)
            )
            tracker.reward(episode, "", chunk.rewards[last])
            if last + 1 < len(logps):
                tracker.see(episode, "", [obs[last + 1]], None)
            yield
            tracker.find(key)
        if chunk.is_terminated or chunk.is_truncated:
            tracker.finish(episode, "", [obs[-1]], not chunk.is_terminated)
            tracker.close(key)
            return
        tracker.see(episode, "", [obs[-1]], None)
        if old := self._unfinished.pop(mark := hash(obs[-1].tobytes()), None):
            tracker.close(old, abandoned=True)
        self._unfinished[mark] = key
        if len(self._unfinished) > MAX_UNFINISHED:
            tracker.close(self._unfinished.pop(next(iter(self._unfinished))), abandoned=True)

    def _episode_at(self, obs: np.ndarray) -> Key:
        if key := self._unfinished.pop(hash(obs.tobytes()), None):
            try:
                if self._tracker.find(key).flush_epoch == self._tracker.order.flush_epoch:
                    return key
                self._tracker.close(key)
            except Error:
                pass  # it has expired
        key = self._client, str(next(self._ids))
        self._tracker.enter(self._client, Start(key[1]), [])
        return key

    def _logps(self, chunk: Chunk, actions: Arrays) -> list[Any]:
        count, runner = len(chunk.rewards), self._tracker.runners[0][0]
        if chunk.action_logp:
            if len(chunk.action_logp) != count:
                raise ProtocolError(f"a chunk has {count} rewards and {len(chunk.action_logp)} of action_logp")
            return chunk.action_logp
        if not (inputs := chunk.action_dist_inputs):
            return [None] * count
        if len(inputs) != count or {*map(len, inputs)} != {runner.layouts.action.params_width}:
            raise ProtocolError(f"action_dist_inputs must have shape {(count, runner.layouts.action.params_width)}")
        return runner.logp(np.array(inputs, np.float32), actions).tolist()

    def close(self) -> None:
        for key in self._unfinished.values():
            self._tracker.close(key, abandoned=True)


def _text_bytes(leaf: Leaf) -> int:
    """The most that it takes as JSON. A client may write a byte as `255.0, `."""
    lists = sum(math.prod(leaf.shape[:axis]) for axis in range(len(leaf.shape)))
    return leaf.size * (8 if leaf.dtype.itemsize == 1 else FLOAT_BYTES) + 2 * lists


@functools.lru_cache(maxsize=1)
def _packed(network: Network) -> str:
    import onnx  # not in the slim install

    model = onnx.load_from_string(network.data)
    old, model.graph.input[0].name = model.graph.input[0].name, INPUT
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = [INPUT if name == old else f"{name}_" if name == INPUT else name for name in names]
    model.doc_string = " " * max(LEAST_FILE_BYTES - len(network.data), 0)
    return base64.b64encode(gzip.compress(model.SerializeToString(), 1)).decode()

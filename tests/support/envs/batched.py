"""Envs with known answers, plain and batched."""

from functools import partial

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import rollmq


class Counter(gymnasium.Env):
    """It shows (t, the task's goal, the last action, a random number), and pays t. Length 0 is random."""

    observation_space = spaces.Box(-np.inf, np.inf, (4,))
    action_space = spaces.Discrete(3)

    def __init__(self, length=4):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.goal = 0, (options or {}).get("goal", 0)
        self.end = self.length or self.np_random.integers(2, 8)
        return self.show(-1), self.info()

    def step(self, action):
        self.t += 1
        return self.show(action), float(self.t), self.t == self.end, False, self.info()

    def show(self, action):
        return np.array([self.t, self.goal, action, self.np_random.random()], np.float32)

    def info(self):
        return {"step": self.t} | ({"score": 10.5 * self.t} if self.t == self.end else {})


class Masked(Counter):
    """Only action t mod 3 is allowed, at the times `when`. Any other raises."""

    def __init__(self, length=0, when=range(100), form=np.array, in_obs=False):
        super().__init__(length)
        self.when, self.form, self.in_obs = when, form, in_obs
        if in_obs:
            self.observation_space = spaces.Dict(seen=self.observation_space, action_mask=spaces.MultiBinary(3))

    def step(self, action):
        assert self.t not in self.when or action == self.t % 3
        return super().step(action)

    def mask(self):
        return self.form([int(action == self.t % 3) for action in range(3)])

    def show(self, action):
        return {"seen": super().show(action), "action_mask": self.mask()} if self.in_obs else super().show(action)

    def info(self):
        return {"action_mask": self.mask()} if self.t in self.when and not self.in_obs else {}


class Reusing(Counter):
    """It has one array for all its observations."""

    def show(self, action):
        self.array = getattr(self, "array", np.zeros(4, np.float32))
        self.array[:] = super().show(action)
        return self.array


class Homemade(gymnasium.vector.VectorEnv):
    """Counters that reset in the same step, and give their last observations under `key`, as older libraries do."""

    single_observation_space, single_action_space = Counter.observation_space, Counter.action_space

    def __init__(self, num_envs, key="final_observation", batched=False, mode=None, env=Counter):
        self.num_envs, self.key, self.batched, self.envs = num_envs, key, batched, [env(0) for _ in range(num_envs)]
        self.metadata = {"autoreset_mode": mode} if mode else {}

    def reset(self, *, seed=None, options=None):
        return np.array([env.reset(seed=seed + index)[0] for index, env in enumerate(self.envs)]), {}

    def step(self, actions):
        last, reward, terminated, truncated, infos = zip(*map(Counter.step, self.envs, actions), strict=True)
        obs = [env.reset()[0] if end else one for env, one, end in zip(self.envs, last, terminated, strict=True)]
        info = {"step": np.array([env.t for env in self.envs])}
        if any(terminated) and self.key:
            for key, values in {self.key: last, "final_info": infos}.items():
                info[key] = np.fromiter((v if end else None for v, end in zip(values, terminated, strict=True)), object)
            info[self.key] = np.array(last) if self.batched else info[self.key]
        return np.array(obs), np.array(reward), np.array(terminated), np.array(truncated), info


VECTOR_KINDS = {
    "sync": SyncVectorEnv,
    "sync, no copy": partial(SyncVectorEnv, copy=False),
    "async": AsyncVectorEnv,
    "async, no copy": partial(AsyncVectorEnv, copy=False),
    "pipes": partial(AsyncVectorEnv, shared_memory=False),
    "pipes, no copy": partial(AsyncVectorEnv, shared_memory=False, copy=False),
}


def vector(mode="NextStep", kind="sync", env=Counter, wrap=False, **options):
    def make(num_envs):
        made = VECTOR_KINDS[kind](
            [lambda: env(**options)] * num_envs, autoreset_mode=gymnasium.vector.AutoresetMode(mode)
        )
        return gymnasium.vector.VectorWrapper(made) if wrap else made

    return make


class Entangled:
    """Counters of random length. With `lazy`, sub-env i answers after i more calls, a reset too."""

    single_observation_space, single_action_space = Counter.observation_space, Counter.action_space

    def __init__(self, num_envs, lazy=False, resets_itself=False):
        self.num_envs, self.lazy, self.resets_itself = num_envs, lazy, resets_itself
        self.envs, self.news = [Counter(0) for _ in range(num_envs)], {}

    def reset_envs(self, ids, seeds, tasks):
        for index, sub in enumerate(ids):
            obs, info = self.envs[sub].reset(seed=seeds and seeds[index], options=tasks and tasks[index])
            self.news[sub] = [sub * self.lazy, obs, 0.0, False, False, info]
        return self.report()

    def step_envs(self, ids, actions):
        for waiting in self.news.values():
            waiting[0] -= 1
        for sub, action in zip(ids, actions, strict=True):
            self.news[sub] = [sub * self.lazy, *self.envs[sub].step(action)]
        steps = self.report()
        if not self.resets_itself or not len(ended := np.array(steps.ids, int)[np.array(steps.terminated, bool)]):
            return steps
        return [steps, self.reset_envs(ended, None, [{"goal": self.envs[sub].goal} for sub in ended])]

    def report(self):
        ids = sorted((sub for sub in self.news if self.news[sub][0] <= 0), reverse=True)
        news = [self.news.pop(sub) for sub in ids]
        obs, reward, terminated = ([one[index] for one in news] for index in (1, 2, 3))
        return rollmq.Steps(ids, obs, reward, terminated, info={"step": [one[5]["step"] for one in news]})


def check_counter_rows(batch):
    """What must hold for any batch of Counters, however they were stepped."""
    obs, following, t = batch["obs"], batch["next_obs"], batch["t"]
    assert obs[:, 0].tolist() == t.tolist()
    assert following[:, 0].tolist() == batch["reward"].tolist() == (t + 1).tolist()
    assert following[:, 2].tolist() == batch["action"].tolist()
    keys = list(zip(batch["slot"].tolist(), batch["episode"].tolist(), t.tolist(), strict=True))
    assert keys == sorted(set(keys))
    for (slot, episode, step), after, ended in zip(keys, keys[1:], batch["terminated"] | batch["truncated"]):  # noqa: B905
        assert after[0] != slot or after == ((slot, episode + 1, 0) if ended else (slot, episode, step + 1))


MODES = ["NextStep", "SameStep", "Disabled"]
GOALS = [{"goal": 5}, {"goal": 6}, {"goal": 7}]
SIMULATORS = {
    **{mode: vector(mode, length=0) for mode in MODES},
    "wrapped": vector(wrap=True, length=0),
    "entangled": Entangled,
    "lazy": partial(Entangled, lazy=True),
}
RESETS_ITSELF = partial(Entangled, lazy=True, resets_itself=True)

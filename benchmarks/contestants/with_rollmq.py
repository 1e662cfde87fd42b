"""rollmq. Setups:

- lagK, to which SAC adds the learner's threads, as in lag1-threads2;
- lagK-workersN for a learner on a GPU, with -acting where the workers use the GPU too;
- stream, or processes, which streams from a worker for each env;
- envpoolK, which samples EnvPool's env under lag K;
- for `solve`, a solver's name and a lag.
"""

import tempfile
import time

import work

import rollmq

options = work.arguments()
env, settings = f"{work.__file__}:{options.workload}", {"envs": options.slots, "workers": work.CORES}
if options.device != "cpu":
    settings |= {"device": options.device, "workers": work.number(options, "workers")}
    settings["worker_device"] = options.device if "acting" in options.setup else None
lag = work.number(options, "")
settings |= {"stream": True} if lag is None else {"lag": lag}
if options.workload == "native" or options.setup.startswith("envpool"):
    settings["envs_per_instance"] = options.slots // work.CORES
if options.setup.startswith("envpool"):
    env, settings["env_args"] = f"{work.__file__}:pooled", {"workload": options.workload}
if options.workload == "uneven":
    settings |= {"workers": options.slots} if options.setup == "processes" else {"env_concurrency": "threads"}


def training():
    if options.workload in work.SAC:
        sac = {"hidden": [options.width] * 2, "activation": "relu", "minibatch": options.minibatch, "lr": work.SAC_LR}
        sac |= {"updates_per_step": 1, "n_step": 1, "warmup": work.SAC_WARMUP, "buffer": work.SAC_BUFFER}
        return {"algo": "sac", "set": sac, "workers": 1, "threads": work.number(options, "threads")}
    ppo = {"epochs": options.epochs, "minibatch": options.minibatch}
    return {"set": ppo | ({"lr": 3e-4, "gamma": 0.99, "gae_lambda": 0.95} if options.workload == "paper" else {})}


def each_has_one_env(iteration):
    """The workers that start first hold the others' envs for a while."""
    workers = iteration._run._trainer.sampler.collector.status.fleet["workers"]
    return [worker["slots"] for worker in workers] == [1] * options.slots


with tempfile.TemporaryDirectory() as out:
    if options.job == "solve":
        slots, epochs, lr = work.SOLVERS[options.setup[:-1]]
        ppo = {"epochs": epochs, "lr": lr, "minibatch": 32 * slots, "gamma": 0.98, "gae_lambda": 0.8}
        settings |= {"envs": slots, "horizon": 32, "set": ppo | {"normalise_reward": False, "normalise_obs": False}}
        settings["workers"] -= settings["lag"]  # the update needs a core beside them
        for iteration in rollmq.iterate("CartPole-v1", seed=options.seed, steps=work.SOLVE_STEPS, out=out, **settings):
            if iteration.metrics["mean_return"] >= work.SOLVED:
                work.report(time.time())
                break
    elif options.job == "train":
        settings |= {"horizon": options.horizon} | training()
        iterations, counts = rollmq.iterate(env, steps=10**9, out=out, **settings), [0]

        def train():
            counts.append(next(iterations).metrics["steps"])
            return counts[-1] - counts[-2]

        train()  # under a lag, the first two batches were sampled together
        while options.workload in work.SAC and counts[-1] < work.SAC_WARMUP:
            train()
        while options.setup == "processes" and not each_has_one_env(next(iterations)):
            pass
        train()
        work.report(work.rate(train, options.seconds))
        iterations.close()
    else:
        with rollmq.Sampler(env, **settings) as sampler:
            sampler.publish(rollmq.Policy(sampler.observation_space, sampler.action_space))
            for _ in range(1 + settings["lag"]):  # what was sampled ahead during the start
                sampler.collect(options.batch)
            work.report(work.rate(lambda: sampler.collect(options.batch) and options.batch, options.seconds))

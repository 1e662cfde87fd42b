"""The envs alone, with ready-made actions. For pixels and native, the policy's forward pass is included."""

import multiprocessing

import numpy as np
import work


def graph(env):
    import rollmq
    from rollmq._config.per_command_settings import SamplerSettings
    from rollmq.learner.export.serialiser import PolicySerialiser
    from rollmq.schemas.spaces.gymnasium_spaces import describe_both
    from rollmq.workers.inference.loading import load_network

    spaces = [getattr(env, f"single_{name}", getattr(env, name)) for name in ("observation_space", "action_space")]
    return PolicySerialiser(SamplerSettings(), load_network).for_workers(
        "", describe_both(*spaces), rollmq.Policy(*spaces)
    )


def share(options, count, data, barrier, results):
    from rollmq.workers.inference.loading import load_network

    forward = load_network(data).run if data else None
    envs = [options.make(count)] if options.workload == "native" else [options.make() for _ in range(count)]
    turns = [[env.action_space.sample() for env in envs] for _ in range(work.HORIZON)]
    seen = [env.reset(seed=seed)[0] for seed, env in enumerate(envs)]

    def plain():
        for actions in turns:
            for env, action in zip(envs, actions, strict=False):
                _, _, terminated, truncated, _ = env.step(action)
                if terminated or truncated:
                    env.reset()
        return count * work.HORIZON

    def pixels():
        for actions in turns:
            forward([np.array(seen)])
            for index, env in enumerate(envs):
                seen[index], _, terminated, truncated, _ = env.step(actions[index])
                if terminated or truncated:
                    seen[index], _ = env.reset()
        return count * work.HORIZON

    def native():
        for (actions,) in turns:
            forward(seen)
            seen[0] = envs[0].step(actions)[0]
        return count * work.HORIZON

    barrier.wait()
    results.put(work.rate({"pixels": pixels, "native": native}.get(options.workload, plain), options.seconds))


if __name__ == "__main__":
    options, context = work.arguments(), multiprocessing.get_context("spawn")
    processes, data = options.slots if options.workload == "uneven" else work.CORES, b""
    if options.workload in ("pixels", "native"):
        data = graph(work.native(1) if options.workload == "native" else work.pixels())
    barrier, results = context.Barrier(processes), context.Queue()
    for _ in range(processes):
        context.Process(target=share, args=(options, options.slots // processes, data, barrier, results)).start()
    work.report(sum(results.get() for _ in range(processes)))

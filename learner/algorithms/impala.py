"""IMPALA: an actor-critic whose targets V-trace corrects for the workers' older weights (Espeholt et al. 2018)."""

from torch.nn import functional

from rollmq.learner.algorithms import (
    Agent,
    Algorithm,
    Batch,
    Context,
    defaults,
    estimate_advantages,
    evaluate_actions,
    mean_metrics,
    scheduled_values,
    shuffled_minibatches,
    standardise,
)

Settings = defaults.IMPALA


def update(agent: Agent, batch: Batch, settings: Settings, context: Context) -> dict[str, float]:
    data = estimate_advantages(agent, batch, lagged=True)
    learning_rate = agent.set_learning_rate(context.progress)
    scheduled = scheduled_values(settings, context.progress)
    ent_coef = scheduled.get("ent_coef", settings.ent_coef)
    advantage = data.weight * standardise(data.advantage)
    records = []
    for minibatch in shuffled_minibatches(agent, data, settings.minibatch, context.rng):
        rows, logp, entropy, value = evaluate_actions(agent, data, minibatch)
        policy_loss = -(logp * advantage[rows]).mean()
        value_loss = functional.mse_loss(value, data.target[rows])
        norm = agent.descend(policy_loss + settings.vf_coef * value_loss - ent_coef * entropy)
        records.append({"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy, "grad_norm": norm})
    return mean_metrics(records) | {
        "importance_weight": data.weight.mean().item(),
        "explained_variance": data.explained_variance,
        "lr": learning_rate,
        **scheduled,
    }


ALGORITHM = Algorithm(settings=Settings, update=update, presets=defaults.PRESETS["impala"], policy_gradient=True)

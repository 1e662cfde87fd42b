"""rl-tools, whose C++ loop steps the Gymnasium envs. Setups: openblasN or mklN, a BLAS and its number of threads."""

import os
import sys
import tempfile

import work

options = work.arguments()
blas, threads = options.setup[:-1], options.setup[-1]
os.environ |= {"OPENBLAS_NUM_THREADS": threads, "MKL_NUM_THREADS": threads}
os.environ["RL_TOOLS_FORCE_MKL" if blas == "mkl" else "RL_TOOLS_DISABLE_MKL"] = "1"
tempfile.tempdir = sys.prefix  # where it keeps what it has compiled

import rltools  # noqa: E402

# Without `force_blas`, it falls back on plain loops where it finds no BLAS.
SHARED = {"interface_name": f"{options.workload}_{blas}", "enable_evaluation": False, "force_blas": True}


def for_both(**settings):
    return {f"{network}_{name}": value for network in ("ACTOR", "CRITIC") for name, value in settings.items()}


def ppo():
    settings = {"N_ENVIRONMENTS": options.slots, "ON_POLICY_RUNNER_STEPS_PER_ENV": options.horizon}
    settings |= {"N_EPOCHS": options.epochs, "BATCH_SIZE": options.minibatch, "OPTIMIZER_ALPHA": 3e-4}
    settings |= for_both(HIDDEN_DIM=64, ACTIVATION_FUNCTION="FAST_TANH") | {"ACTION_ENTROPY_COEFFICIENT": 0}
    state = rltools.PPO(options.make, TOTAL_STEP_LIMIT=10**9, **settings, **SHARED).State(options.seed)

    def iteration():
        state.step()
        return options.batch

    return iteration


def sac():
    """With one env, since each turn of its loop makes one update, however many envs it steps."""
    settings = for_both(HIDDEN_DIM=options.width, ACTIVATION_FUNCTION="RELU", BATCH_SIZE=options.minibatch)
    settings |= {"N_WARMUP_STEPS": work.SAC_WARMUP, "REPLAY_BUFFER_CAP": work.SAC_BUFFER}
    settings |= {"OPTIMIZER_ALPHA": work.SAC_LR, "ALPHA": 1}
    state = rltools.SAC(options.make, STEP_LIMIT=10**9, **settings, **SHARED).State(options.seed)
    for _ in range(work.SAC_WARMUP):
        state.step()

    def iteration():
        for _ in range(options.batch):
            state.step()
        return options.batch

    return iteration


work.report(work.rate(sac() if options.workload in work.SAC else ppo(), options.seconds))

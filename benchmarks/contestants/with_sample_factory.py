"""Sample Factory, which has no entry point for sampling alone. Setups: inline, or a number of asynchronous workers."""

import tempfile
import time

import work
from sample_factory.algo.runners.runner import AlgoObserver
from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
from sample_factory.envs.env_utils import register_env
from sample_factory.train import make_runner


def make(name, *_, **__):
    return getattr(work, name)()


class Clock(AlgoObserver):
    """It starts after the third update, by which the queues are full."""

    def __init__(self, seconds):
        self.seconds, self.marks = seconds, []

    def on_training_step(self, runner, _):
        self.marks.append((time.perf_counter(), runner.env_steps.get(0, 0)))
        if len(self.marks) > 3 and self.marks[-1][0] - self.marks[2][0] > self.seconds and not runner.stopped:
            (start, first), (stop, last) = self.marks[2], self.marks[-1]
            work.report((last - first) / (stop - start))
            runner._stop_training()


if __name__ == "__main__":
    options = work.arguments()
    register_env(options.workload, make)
    inline = options.setup == "inline"
    workers = 1 if inline else int(options.setup)
    with tempfile.TemporaryDirectory() as folder:
        settings = {"env": options.workload, "train_dir": folder, "device": "cpu", "use_rnn": False}
        settings |= {"num_workers": workers, "num_envs_per_worker": options.slots // workers, "rollout": work.HORIZON}
        settings |= {"batch_size": options.batch // work.MINIBATCHES, "num_batches_per_epoch": work.MINIBATCHES}
        settings |= {"num_epochs": work.EPOCHS, "nonlinearity": "tanh", "actor_critic_share_weights": False}
        settings |= {"serial_mode": inline, "async_rl": not inline, "decorrelate_experience_max_seconds": 0}
        settings |= {"worker_num_splits": 1 if inline or workers == options.slots else 2, "normalize_input": False}
        settings |= {"decorrelate_envs_on_one_worker": False, "set_workers_cpu_affinity": False}
        words = [*(f"--{key}={value}" for key, value in settings.items()), "--encoder_mlp_layers", "64", "64"]
        _, runner = make_runner(parse_full_cfg(parse_sf_args(words)[0], words))
        runner.register_observer(Clock(options.seconds))
        runner.init()
        runner.run()

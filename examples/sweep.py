"""A sweep with Ray Tune, in which ASHA ends the weak trials early.

    python examples/sweep.py run.yaml [key=value ...]

The config needs evaluation data, and train.eval_every or train.evals_per_epoch. Each trial is a run of its
own, so `rayft status STORAGE` compares them afterwards.
"""

import contextlib
import os
import queue
import sys
import threading
import time
from pathlib import Path

import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler

import rayft

SPACE = {"optimizer.lr": tune.loguniform(1e-5, 1e-2), "lora.r": tune.choice([8, 16, 32])}
TRIALS, AT_ONCE = 8, 2  # AT_ONCE times parallel.workers should fit in the cluster


class Trial(tune.Trainable):
    """A class, because Tune calls its `cleanup`. It would kill a function that is still saving."""

    _reported_step = 0

    def setup(self, config, base, folder):
        os.chdir(folder)  # Tune has moved to a folder of its own, and the config's paths may be relative
        settings = [f"{key}={value}" for key, value in config.items()]
        run = rayft.load_config(None, [*settings, f"name={base.name}-{self.trial_id}"], defaults=base)
        self._reports, self._go_on = queue.SimpleQueue(), queue.SimpleQueue()
        self._thread = threading.Thread(target=self._train, args=(run,))
        self._thread.start()

    def step(self):
        """One of Tune's iterations is one evaluation."""
        if self.iteration:
            self._go_on.put(True)
        if isinstance(report := self._reports.get(), Exception):
            raise report
        return report

    def cleanup(self):
        self._go_on.put(False)
        self._thread.join()

    def _train(self, run):
        try:
            result = rayft.train(run, on_step=self._on_step)
            self._reports.put({"step": result.step, "eval_loss": result.metrics["eval_loss"], "done": True})
        except Exception as error:
            self._reports.put(error)

    def _on_step(self, metrics):
        # A step that is redone after a failure would count as one more of ASHA's iterations.
        if "eval_loss" in metrics and metrics["step"] > self._reported_step:
            self._reported_step = metrics["step"]
            self._reports.put({"step": metrics["step"], "eval_loss": metrics["eval_loss"]})
            if not self._go_on.get():
                raise rayft.Stop("stopped by Ray Tune")


class WaitForRuns(tune.Callback):
    """Once the last trial is stopped, Tune gives it only 10 seconds, too few to save a large model."""

    def __init__(self, prefix):
        self._prefix = prefix

    def on_step_end(self, iteration, trials, **info):
        if all(trial.is_finished() for trial in trials):
            for trial in trials:
                with contextlib.suppress(rayft.InputError):  # a trial that was refused has no run
                    while rayft.status(f"{self._prefix}-{trial.trial_id}").driver:
                        time.sleep(1)


def sweep(base, space=SPACE, trials=TRIALS, at_once=AT_ONCE):
    os.environ.setdefault("TUNE_FORCE_TRIAL_CLEANUP_S", "86400")  # or a stopped trial is killed after 600 s
    if not ray.is_initialized():
        ray.init(include_dashboard=False, log_to_driver=False)  # joins the cluster in RAY_ADDRESS, if set
    # A trial is only a run's driver, and rayft asks Ray for the workers. So a trial reserves no CPU, which
    # its workers might then wait for, but a sliver of this node: a driver should not be on a spot machine.
    this_node = tune.PlacementGroupFactory([{f"node:{ray.util.get_node_ip_address()}": 0.001}])
    trial = tune.with_resources(tune.with_parameters(Trial, base=base, folder=Path.cwd()), this_node)
    settings = tune.TuneConfig(
        metric="eval_loss",
        mode="min",
        scheduler=ASHAScheduler(max_t=10_000, reduction_factor=2),  # a run's own length ends it
        num_samples=trials,
        max_concurrent_trials=at_once,
    )
    place = base.storage if "://" in base.storage else Path(base.storage).expanduser().absolute()
    # Tune could not restore a trial's checkpoints, which are rayft's, so it is told to take none.
    files = tune.RunConfig(
        storage_path=f"{place}/.tune",
        checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        callbacks=[WaitForRuns(f"{place}/{base.name}")],
    )
    return tune.Tuner(trial, param_space=space, tune_config=settings, run_config=files).fit()


if __name__ == "__main__":
    config = rayft.load_config(sys.argv[1], sys.argv[2:])
    best = sweep(config).get_best_result()
    print(f"The best is {config.name}-{best.metrics['trial_id']}, with {best.config}.")
    print(f"To compare them all: rayft status {config.storage}")

"""What a driver does with a Tracker, without any training."""

import json
import time

from rayft.config.data import DataConfig
from rayft.config.sections import Config, MlflowConfig, ModelConfig
from rayft.storage.location import open_folder
from rayft.tracking.backends.protocol import ResultFiles
from rayft.tracking.console.terminal import Console
from rayft.tracking.log.events import End, Saved, Start
from rayft.tracking.tracker import Tracker


def new_tracker(
    storage,
    *,
    name="bot",
    folder=None,
    parameters=None,
    on_step=None,
    console=None,
    more=None,
    datasets=(),
    results=list,
    has_images=False,
    **mlflow,
):
    config = Config(
        name=name,
        storage=str(storage),
        model=ModelConfig(name="model"),
        data=DataConfig(train="train.jsonl"),
        mlflow=MlflowConfig(**mlflow),
        **(more or {}),
    )
    return Tracker(
        config,
        folder or open_folder(str(storage)) / name,
        run_id=name.encode().hex(),
        parameters=parameters or {},
        total_steps=6,
        console=console or Console(),
        on_step=on_step,
        datasets=datasets,
        results=results,
        has_images=has_images,
    )


def metrics(step, loss=None, **more):
    usual = {"tokens": 100, "tokens_per_s": 50.0, "step_s": 2.0, "workers": 2, "batch_digest": "ab12"}
    return {"step": step, "time": time.time(), "loss": 1 / step if loss is None else loss, **usual, **more}


def start(tracker, step=0):
    tracker.cut_back(step)
    tracker.event(Start(step=step, total_steps=6, host="head", cause="asked"))


def save(tracker, folder, step):
    checkpoint = folder / f"checkpoints/step-{step:06d}"
    tracker.flush()
    checkpoint.write("manifest.json", b'{"step": %d}' % step)
    tracker.event(Saved(step=step, uri=checkpoint.uri, seconds=0.2, bytes=3_000_000, cause="interval"))


def end(tracker, state, step, final=None):
    tracker.event(End(state=state, step=step, cause="", goodput=0.75, final=final))


def result_in(folder, step):
    """The files of an adapter, which nothing can load."""
    place = folder / f"results/step-{step:06d}"
    settings = {"base_model_name_or_path": "org/base", "task_type": "CAUSAL_LM"}
    place.write("adapter_config.json", json.dumps(settings).encode())
    place.write("generation_config.json", b"{}")
    place.write("adapter_model.safetensors", b"weights of step %d" % step)
    return ResultFiles(step, place.uri, place.files())


def tick_until(tracker, condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        tracker.tick()
        time.sleep(0.1)


def history(client, run, key):
    return sorted((metric.step, metric.value) for metric in client.get_metric_history(run.info.run_id, key))


def only_run(client, name="bot"):
    experiment = client.get_experiment_by_name("rayft")
    (run,) = client.search_runs([experiment.experiment_id], f"attributes.run_name = '{name}'")
    return run

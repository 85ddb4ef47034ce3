"""What `recovery.py` compares with: elastic FSDP2 with LoRA, written as Ray Train's guides suggest.

Usage: python -m benchmarks.plain_ray_train MODEL DATA RUN SAVE_EVERY
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import ray.train
from ray.train.torch import TorchTrainer

BATCH_SIZE = 4


def train(settings):
    import peft
    import torch
    import torch.distributed.checkpoint as dcp
    import transformers
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.fsdp import fully_shard

    rank, workers = torch.distributed.get_rank(), torch.distributed.get_world_size()
    base = transformers.AutoModelForCausalLM.from_pretrained(settings["model"])
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    for module in [*base.model.layers, model]:
        fully_shard(module)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 2e-4)

    def state(step):
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "step": torch.tensor(step)}

    step = 0
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            dcp.load(saved := state(0), checkpoint_id=folder)
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
        step = int(saved["step"])
    rows = [json.loads(line) for line in Path(settings["data"]).read_text().splitlines()]
    while True:
        step += 1
        for place in range(rank, BATCH_SIZE, workers):
            row = rows[(step * BATCH_SIZE + place) % len(rows)]
            model(**{key: torch.tensor([ids]) for key, ids in row.items()}).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            with Path(settings["run"], "metrics.jsonl").open("a") as file:
                file.write(json.dumps({"step": step, "time": time.time(), "workers": workers}) + "\n")
        if step % settings["save_every"] == 0:
            with tempfile.TemporaryDirectory() as folder:
                dcp.save(state(step), checkpoint_id=folder)
                ray.train.report({}, ray.train.Checkpoint.from_directory(folder), f"step-{step}-{workers}")


if __name__ == "__main__":
    model, data, run, save_every = sys.argv[1:]
    Path(run).mkdir(parents=True)
    TorchTrainer(
        train,
        train_loop_config={"model": model, "data": data, "run": run, "save_every": int(save_every)},
        scaling_config=ray.train.ScalingConfig(num_workers=(1, 2)),
        run_config=ray.train.RunConfig("run", run, failure_config=ray.train.FailureConfig(max_failures=-1)),
    ).fit()

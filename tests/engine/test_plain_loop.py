"""Every layout gives the plain loop's numbers."""

import pytest

from tests.support.plain_loop import assert_same_steps, load_model, mean_loss, train_plainly, with_adapter
from tests.support.ranks import train_bare
from tests.support.tiny import tiny_config, token_rows


@pytest.mark.parametrize(
    ("strategy", "workers", "tokens", "schedule"),
    [
        ("fsdp", 1, "auto", "cosine"),
        ("fsdp", 2, 1, "linear"),
        ("fsdp", 3, 30, "constant"),
        ("zero3", 1, 30, "linear"),
        ("zero3", 3, 1, "cosine"),
    ],
)
def test_lora_equals_the_plain_loop_across_epochs_and_short_steps(
    llama, rows, tmp_path, strategy, workers, tokens, schedule
):
    model, eval_rows = with_adapter(load_model(llama), tmp_path / "adapter"), token_rows(7, seed=1)
    config = tiny_config(
        llama,
        tmp_path,
        f"lora.init_from={tmp_path / 'adapter'}",
        f"parallel.strategy={strategy}",
        f"parallel.micro_batch_tokens={tokens}",
        f"optimizer.schedule={schedule}",
        "optimizer.warmup_steps=2",
        "optimizer.weight_decay=0.1",
        "train.epochs=3",
        "train.eval_every=2",
    )
    run = train_bare(config, rows, workers, eval_rows)
    assert_same_steps(run.steps, train_plainly(model, rows, config))
    assert [step["examples"] for step in run.steps] == [4, 4, 2] * 3
    assert run.steps[-1]["eval_loss"] == pytest.approx(mean_loss(model, eval_rows), rel=1e-4)
    assert (run.plan.path, run.plan.fused_blocks) == ("packed, loss on targets only", True)


@pytest.mark.parametrize("tuning", ["lora", "full"])
def test_a_run_moved_between_backends_and_sizes_equals_the_plain_loop(llama, rows, tmp_path, tuning):
    model, settings = load_model(llama), ["train.max_steps=9", "optimizer.warmup_steps=4", "lora=null"]
    if tuning == "lora":
        model = with_adapter(model, tmp_path / "adapter")
        settings[-1] = f"lora.init_from={tmp_path / 'adapter'}"
    steps = []
    for strategy, workers, pause in [("fsdp", 2, 2), ("zero3", 3, 6), ("fsdp", 1, 9)]:
        config = tiny_config(
            llama, tmp_path, *settings, f"parallel.strategy={strategy}", f"train.stop_after_step={pause}"
        )
        steps += train_bare(config, rows, workers).steps
    assert_same_steps(steps, train_plainly(model, rows, config))


@pytest.mark.parametrize("strategy", ["fsdp", "zero3"])
@pytest.mark.parametrize("tuning", ["lora", "full"])
@pytest.mark.slow
def test_offload_with_checkpointing_equals_the_plain_loop_and_resumes(
    llama, rows, tmp_path, strategy, tuning
):
    model = load_model(llama)
    settings = ["train.max_steps=5", f"parallel.strategy={strategy}", "parallel.offload=true", "lora=null"]
    if tuning == "lora":
        model = with_adapter(model, tmp_path / "adapter")
        settings[-1] = f"lora.init_from={tmp_path / 'adapter'}"
    settings += ["parallel.activation_checkpointing=true", "parallel.micro_batch_tokens=20"]
    first = train_bare(tiny_config(llama, tmp_path, *settings, "train.stop_after_step=2"), rows, 2)
    config = tiny_config(llama, tmp_path, *settings)
    assert_same_steps(first.steps + train_bare(config, rows, 3).steps, train_plainly(model, rows, config))


def test_hybrid_sharding_equals_the_plain_loop_through_changes_of_size(llama, rows, tmp_path):
    steps, file_counts = [], []
    for node_sizes, pause in [((2, 2), 2), ((2, 1), 4), ((3,), 6)]:
        config = tiny_config(
            llama,
            tmp_path,
            "lora=null",
            "parallel.hybrid=true",
            "train.max_steps=6",
            f"train.stop_after_step={pause}",
        )
        run = train_bare(config, rows, sum(node_sizes), node_sizes=node_sizes)
        steps += run.steps
        file_counts.append(len(run.store.checked(pause).files))
    assert_same_steps(steps, train_plainly(load_model(llama), rows, config))
    assert file_counts == [2, 1, 3]  # one replica writes

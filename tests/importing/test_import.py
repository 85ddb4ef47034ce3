"""`rayft import`, on generated configs in each trainer's manner."""

import json

import pytest
from typer.testing import CliRunner

from rayft.cli.app import app
from rayft.config.data import Columns, Source, listed
from rayft.config.loading import load_config
from rayft.config.sections import LoraConfig, OptimizerConfig

AXOLOTL = """
base_model: acme/base-8b
adapter: qlora
load_in_4bit: true
load_in_8bit: false
lora_r: 24
lora_alpha: 12
lora_target_modules: [up_proj, v_proj]
lora_model_dir:
datasets:
  - path: acme/chats
    type: chat_template
    field_messages: turns
    split: train[:5%]
    drop_system_message: true
  - path: json
    data_files: [a.jsonl]
    type: {field_instruction: ask, field_output: reply, format: "Q: {instruction}"}
val_set_size: 0.02
output_dir: ./out/helper
sequence_len: 3000
sample_packing: true
micro_batch_size: 3
gradient_accumulation_steps: 5
max_steps: 45
learning_rate: 7e-5
warmup_ratio: 0.1
cosine_min_lr_ratio: 0.2
optimizer: adamw_bnb_8bit
neftune_noise_alpha: 5
flash_attention: true
special_tokens: {pad_token: <pad>, eos_token: <stop>}
"""
LLAMA_FACTORY = """
model_name_or_path: acme/base-8b
do_train: true
stage: dpo
pref_loss: simpo
pref_beta: 2.5
simpo_gamma: 0.7
lora_rank: 12
dataset: mine, theirs
max_samples: 70
template: qwen
per_device_train_batch_size: 2
"""
DATASETS = {
    "mine": {"file_name": "mine.json", "ranking": True, "columns": {"prompt": "ask", "chosen": "chosen"}},
    "theirs": {"hf_hub_url": "acme/pairs", "subset": "en", "formatting": "sharegpt"},
    "pictures": {"file_name": "vqa/p.json", "formatting": "sharegpt", "columns": {"images": "scans"}},
    "films": {"file_name": "f.json", "columns": {"videos": "videos"}},
    "plain": {"file_name": "plain.json"},
    "rated": {"file_name": "r.json", "columns": {"prompt": "q", "response": "a", "kto_tag": "good"}},
}
TRL = """
model_name_or_path: acme/base-8b
dataset_name: acme/pairs
dataset_config: en
eval_strategy: steps
eval_steps: 20
beta: 0.3
lr_scheduler_type: constant
warmup_steps: 9
num_train_epochs: 1.5
report_to: [wandb, tensorboard]
"""
AXOLOTL_LEAST = "base_model: acme/base-8b\nlearning_rate: 3e-3\n"
CHATS = "datasets: [{path: a.jsonl, type: chat_template}]\n"
LLAMA_FACTORY_LEAST = "model_name_or_path: acme/base-8b\ndo_train: true\ndataset: plain,rated\n"
TRL_LEAST = "model_name_or_path: acme/base-8b\ndataset_name: rows.jsonl\n"


@pytest.fixture
def run_import(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/dataset_info.json").write_text(json.dumps(DATASETS))

    def run(text, *options):
        (tmp_path / "theirs.yml").write_text(text)
        return CliRunner().invoke(app, ["import", "theirs.yml", *options])

    return run


@pytest.fixture
def imported(run_import, tmp_path):
    def run(text, *options):
        result = run_import(text, *options)
        assert result.exit_code == 0, result.output
        (tmp_path / "run.yaml").write_text(result.stdout)
        changes, _, unneeded = result.stdout.partition("\n\n# ")[2].partition("Not needed")
        return load_config("run.yaml"), " ".join(changes.replace("#", "").split()), unneeded

    return run


def test_trls_grpo_counts_prompts_and_keeps_its_rewards(imported):
    own = """
reward_funcs: [think_format_reward, my.rewards.is_short]
reward_weights: [1, 0.25]
num_generations: 6
per_device_train_batch_size: 3
gradient_accumulation_steps: 4
max_completion_length: 90
scale_rewards: batch
beta: 0.04
loss_type: dr_grpo
top_p: 0.9
use_vllm: true
use_peft: true
"""
    config, changes, unneeded = imported(TRL_LEAST + own, "--gpus", "2")
    assert (config.objective.name, config.objective.beta, config.objective.scale_rewards) == (
        "grpo",
        0.04,
        "step",
    )
    assert (config.train.batch_size, config.sampling.per_prompt, config.sampling.max_tokens) == (4, 6, 90)
    assert [(one.function, one.weight) for one in config.rewards] == [
        ("trl.rewards:think_format_reward", 1),
        ("my.rewards:is_short", 0.25),
    ]
    assert (config.optimizer.lr, config.lora.dropout, config.data.too_long) == (1e-6, 0, "drop")
    assert all(key in changes for key in ("loss_type: dr_grpo", "top_p: 0.9", "lora_dropout: 0.05"))
    assert "use_vllm" in unneeded


def test_trls_distillation_is_on_policy(imported):
    config, changes, _ = imported(
        TRL_LEAST + "teacher_model_name_or_path: acme/big\nteacher_model_revision: v2\nbeta: 0.5"
    )
    assert (config.objective.name, config.objective.teacher, config.objective.on_policy) == (
        "distill",
        "acme/big@v2",
        True,
    )
    assert (config.train.batch_size, "beta: 0.5" in changes) == (8, True)


def test_axolotl(imported):
    config, changes, unneeded = imported(AXOLOTL, "--gpus", "4")
    assert (config.storage, config.name, config.model.name, config.seed) == (
        "out",
        "helper",
        "acme/base-8b",
        42,
    )
    lora = config.lora
    assert (lora.r, lora.alpha, lora.targets, lora.quantize_base) == (24, 12, ("up_proj", "v_proj"), "nf4")
    assert config.data.train == (
        Source(path="acme/chats", split="train[:5%]", columns=Columns(messages="turns")),
        Source(path="a.jsonl", columns=Columns(prompt="ask", completion="reply")),
    )
    assert (config.data.eval_fraction, config.data.max_length) == (0.02, 3000)
    assert (config.train.batch_size, config.train.max_steps) == (60, 45)
    assert config.optimizer == OptimizerConfig(lr=7e-5, warmup_steps=4, min_lr_fraction=0.2)
    for key in (
        "sample_packing",
        "optimizer",
        "neftune_noise_alpha",
        "eos_token",
        "type.format",
        "drop_system",
    ):
        assert key in changes and key not in unneeded
    assert "flash_attention" in unneeded


def test_llama_factory(imported):
    config, changes, _ = imported(LLAMA_FACTORY)
    assert (config.objective.name, config.objective.beta, config.objective.gamma) == ("simpo", 2.5, 0.7)
    assert (config.lora.r, config.lora.alpha, config.lora.targets) == (12, 24, "all-linear")
    assert config.data.train == (
        Source(path="data/mine.json", split="train[:70]", columns=Columns(prompt="ask")),
        Source(path="acme/pairs", config="en", split="train[:70]"),
    )
    assert (config.train.batch_size, config.train.epochs) == (2, 3)
    assert (config.optimizer.lr, config.optimizer.schedule) == (5e-5, "linear")
    assert "template: qwen" in changes


def test_trl(imported):
    config, changes, _ = imported(TRL, "--gpus", "2")
    assert (config.lora, config.objective.name, config.objective.beta) == (None, "dpo", 0.3)
    assert config.data.eval == Source(path="acme/pairs", config="en", split="test")
    assert (config.train.batch_size, config.train.epochs, config.train.eval_every) == (16, 2, 20)
    assert (config.optimizer.lr, config.optimizer.warmup_steps, config.data.max_length) == (1e-6, 0, 1024)
    assert (config.wandb.project, config.tensorboard) == ("huggingface", True)
    assert "num_train_epochs: 1.5" in changes
    assert imported(TRL, "--trl-command", "kto")[0].objective.name == "kto"


def test_rates_of_their_own_decay_evaluations_and_patience(imported):
    more = "loraplus_lr_ratio: 16\nembedding_lr: 7e-6\nweight_decay: 0.1\nearly_stopping_patience: 3\n"
    config, changes, _ = imported(AXOLOTL + more)  # which trains no embeddings, and evaluates only once
    assert (config.optimizer.lora_b_lr_factor, config.optimizer.embedding_lr_factor) == (16, 1)
    assert "embedding_lr" in changes and "early_stopping_patience" in changes

    more += "lora_modules_to_save: [lm_head]\nevals_per_epoch: 4\neval_table_size: 2\n"
    config = imported(AXOLOTL + more.replace("loraplus_lr_ratio: 16", ""))[0]
    assert (config.optimizer.embedding_lr_factor, config.optimizer.decay_norms_and_biases) == (0.1, False)
    assert (config.train.evals_per_epoch, config.train.patience, config.train.eval_samples) == (4, 3, 2)

    more = "eval_dataset: mine,theirs\neval_on_each_dataset: true\neval_strategy: epoch\neval_steps: 5\n"
    config = imported(LLAMA_FACTORY + more + "early_stopping_steps: 2")[0]
    assert [source.name for source in config.data.eval] == ["mine", "theirs"]
    assert (config.train.evals_per_epoch, config.train.eval_every, config.train.patience) == (1, None, 2)


@pytest.mark.parametrize(
    "more", ["train_on_inputs: true", "test_datasets: [{path: a.jsonl, type: pretrain}]"]
)
def test_sample_answers_are_left_out_where_there_are_no_prompts(imported, more):
    config, changes, _ = imported(f"{AXOLOTL}eval_table_size: 2\n{more}")
    assert config.train.eval_samples == 0 and "eval_table_size: 2" in changes


@pytest.mark.parametrize(
    ("more", "steps", "fraction"),
    [
        ("max_steps: 10000", 100, None),
        ("max_steps: 250", 7, None),
        ("max_steps: 50", 2, None),
        ("max_steps: 10000\nwarmup_ratio: 0.05", 500, None),
        ("warmup_steps: 0\nwarmup_ratio: 0.1", 0, None),
        ("warmup_ratio: 0", 0, None),
        ("warmup_steps: 0.1", 0, 0.1),
        ("warmup_ratio: 0.1", 0, 0.1),
        ("warmup_steps: 9\nlr_scheduler: constant", 0, None),
    ],
)
def test_axolotls_warm_up(imported, more, steps, fraction):
    config, changes, _ = imported(AXOLOTL_LEAST + CHATS + more)
    assert (config.optimizer.warmup_steps, config.optimizer.warmup_fraction, changes) == (steps, fraction, "")


@pytest.mark.parametrize(
    "text",
    [
        AXOLOTL_LEAST + CHATS + "optimizer: muon",
        AXOLOTL_LEAST + CHATS + "optimizer: schedule_free_adamw",
        TRL_LEAST + "learning_rate: 3e-3\noptim: galore_adamw_8bit",
        TRL_LEAST + "learning_rate: 3e-3\noptim: sgd",
        LLAMA_FACTORY_LEAST + "learning_rate: 3e-3\nuse_muon: true",
    ],
)
def test_another_optimizers_settings_do_not_reach_adamw(imported, text):
    config, changes, _ = imported(text + "\nweight_decay: 1\nadam_beta2: 0.5\nmax_grad_norm: 3")
    ours, usual = config.optimizer, OptimizerConfig()
    assert (ours.lr, ours.weight_decay, ours.betas, ours.max_grad_norm) == (usual.lr, 0, usual.betas, 3)
    assert "rayft trains with AdamW" in changes and "learning_rate: 3e-3" in changes


@pytest.mark.parametrize(
    ("text", "length", "too_long"),
    [
        (AXOLOTL_LEAST + CHATS, 512, "drop"),
        (AXOLOTL_LEAST + CHATS + "excess_length_strategy: truncate", 512, "cut"),
        (AXOLOTL_LEAST + "datasets: [{path: a.jsonl, type: completion}]", 512, "drop"),
        (
            AXOLOTL_LEAST + "datasets: [{path: a, type: completion}]\nexcess_length_strategy: truncate",
            512,
            "drop",
        ),
        (LLAMA_FACTORY_LEAST, 2048, "cut"),
        (TRL_LEAST, 1024, "cut"),
        (TRL_LEAST + "max_length: null", None, "drop"),
        (TRL_LEAST + "max_seq_length: null", None, "drop"),
    ],
)
def test_long_examples_fare_as_they_did_and_texts_stay_apart(imported, text, length, too_long):
    data = imported(text)[0].data
    assert (data.max_length, data.too_long, data.join_text) == (length, too_long, False)


@pytest.mark.parametrize(
    ("text", "dropout"),
    [
        (TRL_LEAST + "use_peft: true", 0.05),
        (TRL_LEAST + "use_peft: true\nbeta: 0.1", 0),
        (TRL_LEAST + "use_peft: true\nbeta: 0.1\ndisable_dropout: false", 0.05),
        (LLAMA_FACTORY + "lora_dropout: 0.1", 0),
        (AXOLOTL_LEAST + CHATS + "adapter: lora\nlora_dropout: 0.1\nrl: orpo", 0),
    ],
)
def test_preference_trainers_have_no_dropout(imported, text, dropout):
    assert imported(text)[0].lora.dropout == dropout


@pytest.mark.parametrize(
    ("more", "weights"),
    [
        ("mix_strategy: interleave_over", [1, 1]),
        ("mix_strategy: interleave_under\ninterleave_probs: 0.25,0.75", [0.25, 0.75]),
        ("mix_strategy: interleave_once\ninterleave_probs: 0.25,0.75", [None, None]),
    ],
)
def test_interleaved_datasets_keep_their_shares(imported, more, weights):
    config, changes, _ = imported(LLAMA_FACTORY_LEAST + more)
    assert [source.weight for source in listed(config.data.train)] == weights
    assert ("an epoch ends" in changes) == any(weights)


def test_columns_of_preference_data(imported):
    own = "{field_prompt: query, field_chosen: chosen, field_rejected: worse}"
    text = f"{AXOLOTL_LEAST}rl: dpo\ndatasets: [{{path: pairs.jsonl, type: {own}}}]"
    config, changes, _ = imported(text)
    columns = Columns(prompt="query", rejected="worse")
    assert config.data.train == Source(path="pairs.jsonl", columns=columns, template=False)
    assert "field_" not in changes

    config, changes, _ = imported(text.replace("worse", "worse, prompt_format: '[INST] {prompt}'"))
    assert config.data.train.template and "prompt_format" in changes

    rated = imported(LLAMA_FACTORY_LEAST + "stage: kto")[0].data.train[1]
    assert rated.columns == Columns(prompt="q", completion="a", label="good")


def test_evaluation_reads_the_split_that_the_other_trainer_did(imported):
    theirs = "test_datasets: [{path: acme/chats}, {path: data/held.jsonl}]"
    assert [one.split for one in listed(imported(AXOLOTL_LEAST + CHATS + theirs)[0].data.eval)] == [
        "test",
        None,
    ]
    assert imported(LLAMA_FACTORY_LEAST + "eval_dataset: theirs")[0].data.eval.split == "train"


def test_settings_that_the_other_trainer_ignores_or_implies(imported):
    assert imported(TRL_LEAST + "loss_type: sigmoid\nlabel_smoothing: 0.2")[0].objective.label_smoothing == 0
    assert imported(LLAMA_FACTORY_LEAST + "stage: dpo\ndpo_label_smoothing: 0.2")[0].objective.label_smoothing
    assert not imported(TRL_LEAST + "loss_type: kto")[0].data.shuffle
    lora = AXOLOTL_LEAST + CHATS + "adapter: lora\n"
    config = imported(lora + "loraplus_lr_ratio: 4\nweight_decay: 0.1\nbf16: auto\nfp16: true")[0]
    assert (config.optimizer.weight_decay, config.model.precision) == (0, "fp16")
    assert imported(lora + "lora_target_parameters: [experts.down_proj]")[0].lora.targets == (
        "experts.down_proj",
    )
    assert imported(lora + "sequence_parallel_degree: 4", "--gpus", "8")[0].train.batch_size == 2


_PRIOR = LLAMA_FACTORY_LEAST + "adapter_name_or_path: sft\n"
_TIED = AXOLOTL_LEAST + CHATS + "adapter: lora\nlora_modules_to_save: [embed_tokens, lm_head]\n"


@pytest.mark.parametrize(
    ("text", "unless", "said"),
    [
        (AXOLOTL_LEAST + CHATS, "warmup_ratio: 0.03", "at most 100"),
        (_PRIOR + "stage: dpo\n", "pref_loss: simpo", "reference model is the bare base"),
        (_PRIOR + "stage: kto\n", "create_new_adapter: true", "reference model is the bare base"),
        (_TIED, "peft_ensure_weight_tying: true", "PEFT unties them"),
        (LLAMA_FACTORY_LEAST + "add_special_tokens: <a>\n", "finetuning_type: full", "PEFT unties them"),
        (LLAMA_FACTORY_LEAST + "packing: true\n", "neat_packing: true", "Examples see each other"),
        (TRL_LEAST + "label_smoothing: 0.2\nbeta: 0.1\n", "loss_type: ipo", "Up to 0.28"),
        (TRL_LEAST + "beta: 0.1\n", "dataset_text_field: body", "template: false"),
        (TRL_LEAST + "completion_only_loss: true\n", "assistant_only_loss: true", "every turn"),
        (TRL_LEAST, "router_aux_loss_coef: 0", "router's loss"),
    ],
    ids=lambda value: value if "\n" not in value else "",
)
def test_a_difference_is_listed_where_it_applies(imported, text, unless, said):
    assert said in imported(text)[1]
    assert said not in imported(text + unless)[1]


def test_a_starting_adapter_decides_its_own_shape(imported):
    config = imported(_PRIOR + "lora_rank: 4\nlora_target: q_proj\nuse_dora: true")[0]
    assert config.lora == LoraConfig(init_from="sft")


def test_deepspeeds_own_optimizer_is_listed(imported, tmp_path):
    text = AXOLOTL_LEAST + CHATS + "deepspeed: zero.json"
    assert "deepspeed: zero.json. It cannot be read" in imported(text)[1]
    (tmp_path / "zero.json").write_text('{"optimizer": {"type": "Lamb"}}')
    assert "sets as optimizer" in imported(text)[1]
    (tmp_path / "zero.json").write_text('{"zero_optimization": {"stage": 2}, "gradient_clipping": "auto"}')
    assert "deepspeed" in imported(text)[2]


def test_the_files_own_text_stays_text_and_its_secrets_stay_behind(imported, tmp_path):
    template = "{{ a }}\n  # b \n\n"
    odd = {"chat_template_jinja": template, "x\nseed: 7\u2028seed: 8": "y\nseed: 9", "my_api_key": "sesame"}
    odd["mlflow_tracking_uri"] = "https://me:sesame@mlflow.example"
    config, *_ = imported(AXOLOTL + "".join(f"{json.dumps(k)}: {json.dumps(v)}\n" for k, v in odd.items()))
    assert (config.model.chat_template, config.seed) == (template, 42)
    assert "sesame" not in (tmp_path / "run.yaml").read_text()


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        (AXOLOTL + "rl: grpo\ngptq: true", ["rl: grpo", "GPTQ"]),
        (AXOLOTL.replace("lora_r: 24", "lora_r: big"), ["lora_r: big must be a whole number"]),
        (AXOLOTL.replace("lora_r: 24", "lora_r: 0"), ["theirs.yml", "lora.r"]),
        (LLAMA_FACTORY.replace("theirs", "films"), ["training on videos"]),
        (LLAMA_FACTORY.replace("theirs", "absent"), ["has no dataset absent"]),
        (LLAMA_FACTORY + "dataset_dir: elsewhere", ["elsewhere/dataset_info.json"]),
        (LLAMA_FACTORY.replace("do_train", "do_eval"), ["does not train"]),
        (LLAMA_FACTORY + "adapter_name_or_path: a,b", ["several adapters"]),
        (LLAMA_FACTORY + "mix_strategy: interleave_over\ninterleave_probs: 1", ["each of the 2 datasets"]),
        (TRL_LEAST + "reward_funcs: [get_soft_overlong_punishment]", ["such reward function"]),
        (TRL_LEAST + "reward_funcs: a.b\nreward_weights: [1, 2]", ["each of the 1 reward_funcs"]),
        (TRL_LEAST + "num_generations: 4\nreward_model_name_or_path: acme/judge", ["reward models"]),
        (TRL + "loss_type: hinge", ["loss_type: hinge"]),
        ("model: {name: a}", ["not a config of axolotl"]),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_what_cannot_be_carried_over_is_named_and_nothing_is_printed(run_import, text, parts):
    result = run_import(text)
    assert (result.exit_code, result.stdout) == (2, "")
    assert all(part in result.stderr for part in parts), result.stderr


def test_training_on_such_a_file_points_to_the_import(run_import):
    run_import(AXOLOTL)
    result = CliRunner().invoke(app, ["train", "theirs.yml"])
    assert result.exit_code == 2
    assert "rayft import theirs.yml" in result.stderr


def test_llama_factorys_images_keep_their_folder_size_and_frozen_tower(imported):
    least = LLAMA_FACTORY_LEAST.replace("plain,rated", "pictures")
    config, changes, _ = imported(least + "video_max_pixels: 16384")
    assert config.data.train == Source(
        path="data/vqa/p.json", columns=Columns(images="scans"), image_folder="data"
    )
    assert (config.model.max_image_pixels, config.model.train_vision) == (589_824, False)
    assert "video" not in changes
    config, changes, _ = imported(
        least + "media_dir: /scans\nimage_max_pixels: 9000\nfreeze_vision_tower: false"
    )
    assert (config.data.train.image_folder, config.model.max_image_pixels) == ("/scans", 9000)
    assert config.model.train_vision and "tower and its projector together" in changes


def test_axolotls_images_are_not_limited_in_length_and_tune_the_tower_with_the_rest(imported):
    least = AXOLOTL_LEAST + CHATS + "processor_type: AutoProcessor\nsequence_len: 64\n"
    config, changes, _ = imported(least + "image_size: 512")
    assert (config.data.train.image_folder, config.data.max_length) == (".", None)
    assert (config.model.max_image_pixels, config.model.train_vision) == (262_144, True)
    assert "adds no padding" in changes
    assert not imported(least + "freeze_mm_modules: true")[0].model.train_vision
    config, changes, _ = imported(least + "adapter: lora\nlora_target_linear: true")
    assert not config.model.train_vision and "set model.train_vision" in changes

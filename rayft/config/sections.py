"""The config: frozen dataclasses. The string under each field is its entry in docs/reference/config.md."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from rayft.config.bounds import COUNT, FRACTION, NOT_NEGATIVE, POSITIVE, Count, Interval, OptionalCount
from rayft.config.data import STORED_PREFIX, DataConfig, FromPython, TextOrObject

# Each is a module of `rayft.objectives`.
ObjectiveName = Literal["sft", "dpo", "ipo", "simpo", "orpo", "kto", "grpo", "distill"]

Precision = Literal["fp32", "bf16", "fp16", "fp8"]
ZERO_BUCKET_ELEMENTS = 50_000_000  # the most gradients that ZeRO-3 reduces at once
USUAL_LORA = {"r": 16, "alpha": 32.0, "targets": "all-linear", "rslora": False, "dora": False}
_USUAL: Any = None  # under `init_from` it stays null until that adapter has been read


@dataclass(frozen=True, kw_only=True)
class ObjectiveConfig:
    name: ObjectiveName = "sft"
    """`sft` learns the data's answers, and [`distill`](../guides/distillation.md) a teacher's.
    [`grpo`](../guides/reinforcement-learning.md) learns from `rewards` for the model's own. The others learn
    from preferred and rejected ones."""
    loss: TextOrObject | None = None
    """[A loss of your own](../guides/own-loss.md) in place of the objective's formula, as `file.py:function`
    or `module:function`. In Python, also the function."""
    beta: Annotated[float | None, NOT_NEGATIVE] = None
    """By default 0.1, 2 for `simpo` and 0 for `grpo`. Under `dpo`, `ipo`, `kto` and `grpo`, more holds the
    model nearer to where it began."""
    scale_rewards: Literal["group", "step", "none"] = "group"
    """For `grpo`: an advantage is divided by the standard deviation of its group's rewards, of the step's,
    or by nothing."""
    gamma: Annotated[float, NOT_NEGATIVE] = 0.5
    """The margin that `simpo` aims for."""
    label_smoothing: Annotated[float, Interval(0, below=0.5)] = 0.0
    """For `dpo` and `simpo`: the share of pairs that are taken to be judged the wrong way round."""
    sft_weight: Annotated[float, NOT_NEGATIVE] = 0.0
    """Adds this much of the supervised loss on the preferred answers. `orpo` has a weight of 1 besides."""
    desirable_weight: Annotated[float, POSITIVE] = 1.0
    """For `kto`: the weight of a good answer's loss."""
    undesirable_weight: Annotated[float, POSITIVE] = 1.0
    """For `kto`: the weight of a bad answer's loss."""

    teacher: str | None = None
    """For [`distill`](../guides/distillation.md): a hub id, a folder or a run's result, with the student's
    tokenizer. `ID@REVISION` takes a branch, tag or commit on the hub."""
    on_policy: bool = False
    """For `distill`: learn on the student's own samples, in place of the data's answers."""

    def __post_init__(self) -> None:
        if callable(self.loss):
            object.__setattr__(self, "loss", FromPython(self.loss))


@dataclass(frozen=True, kw_only=True)
class SamplingConfig:
    per_prompt: OptionalCount = None
    """Samples for each prompt. By default 8 to train under `grpo`, and else 1."""
    max_tokens: Count = 512
    """The most tokens in a sample. It also ends where the model's context does."""
    temperature: Annotated[float | None, NOT_NEGATIVE] = None
    """By default 1 for training, and 0, which is greedy, for evaluating and generating."""
    cache_tokens: Annotated[int | None, NOT_NEGATIVE] = None
    """Tokens whose keys and values a worker holds while it samples. By default 65,536 on a GPU and 16,384 on
    a CPU, or fewer if memory is short. In a run, 0 leaves the model sharded, which is far slower."""


@dataclass(frozen=True, kw_only=True)
class Reward:
    """A reward function with settings of its own."""

    function: TextOrObject
    """`file.py:function`, `module:function`, `exact_match`, `last_number` or `valid_json`. In Python, also
    the function."""
    weight: float = 1.0
    """Its factor in the sum of the rewards."""
    name: str | None = None
    """It is logged as `eval_reward/NAME`. By default the function's name."""
    timeout_s: Annotated[float, POSITIVE] = 300.0
    """How long one call may take."""

    def __post_init__(self) -> None:
        if callable(self.function):
            object.__setattr__(self, "function", FromPython(self.function))

    @property
    def title(self) -> str:
        return self.name or str(self.function).removeprefix(STORED_PREFIX).rpartition(":")[2].strip("<>")


RewardSettings = TextOrObject | Reward | tuple[TextOrObject | Reward, ...]


def as_rewards(given: Any) -> tuple[Any, ...]:
    """A `Reward` for each name or function, whether one or a list was given."""
    items = given if isinstance(given, list | tuple) else [] if given in (None, "") else [given]
    return tuple(
        Reward(function=item) if isinstance(item, str | FromPython) or callable(item) else item
        for item in items
    )


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    name: str
    """A hub id, or a folder or `s3://` URI with the files that `save_pretrained` writes."""
    revision: str | None = None
    """A branch, tag or commit on the hub. A run keeps the commit that it began with."""
    precision: Literal["auto", "fp32", "bf16", "fp16", "fp8"] = "auto"
    """`auto` takes bf16 where the hardware has it, fp16 on older GPUs if the model is known to suit that,
    and fp32 elsewhere. It chooses once, and the run keeps that.
    `fp8` runs as bf16, but with the blocks' large matrix products in 8 bits. It is for
    H100 and later, is emulated, slowly, elsewhere, and is never chosen by `auto`."""
    pretrained: bool = True
    """`false` draws the weights from `seed`, by the model's own scheme. Needs `lora: null`."""
    overrides: dict[str, Any] = field(default_factory=dict)
    """Values that replace those in the model's `config.json`, such as `num_hidden_layers`."""
    chat_template: str | None = None
    """A Jinja template, a file that holds one, or `chatml`, to use in place of the tokenizer's."""
    template_arguments: dict[str, Any] = field(default_factory=dict)
    """Variables for the chat template, such as `enable_thinking`."""
    own_dropout: bool = False
    """Train with the model's own dropout and router noise. The result then depends on the number of workers
    and the size of a micro-batch. An objective with a reference or samples never uses them."""
    add_tokens: tuple[str, ...] = ()
    """Special tokens to add. The embeddings grow to hold them and are trained, under LoRA too."""
    max_image_pixels: OptionalCount = None
    """The model's processor scales images down to about this many pixels, or to its smallest size.
    `null` leaves it as published."""
    train_vision: bool = False
    """Also tune the vision tower and its projector: all their weights, or under LoRA those of their layers
    that `lora.targets` selects. They never have dropout."""
    as_text_model: bool = False
    """Open a model for images as `AutoModelForCausalLM` and `AutoTokenizer` do: as its text-only class, or
    with its towers trained too if it has no such class, and without its processor's chat template."""


@dataclass(frozen=True, kw_only=True)
class LoraConfig:
    r: Count = _USUAL
    """The adapters' rank."""
    alpha: Annotated[float, POSITIVE] = _USUAL
    """An adapter's output is scaled by `alpha / r`."""
    dropout: Annotated[float, FRACTION] = 0.0
    """Dropout on the adapters' input."""
    targets: Literal["all-linear"] | tuple[str, ...] = _USUAL
    """Module names, regular expressions for whole names, or `all-linear` for every linear layer of the
    language model but the output head. Where a model has separate `q_proj`, `k_proj` and `v_proj`, the name
    `qkv_proj` adapts them as one, with a shared A."""
    experts: Literal["auto", "peft"] | bool = "auto"
    """Adapters on a mixture's routed experts. `auto` adapts those that `targets` selects, which `all-linear`
    does, unless `init_from` has none for them. `true` always does. With `dropout` or `dora`, set `false`.
    `peft` gives PEFT only the adapted layers' names, and lets it choose the experts and their rank."""
    init_from: str | None = None
    """A PEFT adapter (folder or hub id) to start from. It brings its rank, scale, targets, added tokens and
    chat template, in place of the defaults. A setting that contradicts them is refused."""
    rslora: bool = _USUAL
    """Scale by `alpha / sqrt(r)` (rank-stabilised LoRA)."""
    dora: bool = _USUAL
    """Also train a magnitude for each output (DoRA)."""
    train_modules: tuple[str, ...] = ()
    """Modules to train in full beside the adapters, such as `lm_head` or `norm`."""
    train_tokens: tuple[str, ...] = ()
    """Tokens whose rows of the embeddings and the head are trained, such as an end token that the base never
    learned. With any named here, `model.add_tokens` trains just its own rows too."""
    quantize_base: Literal["nf4"] | None = None
    """`nf4` keeps the blocks' frozen linear layers and experts in 4 bits (QLoRA). Needs bitsandbytes."""
    quantize_experts: bool = True
    """`false` leaves a mixture's routed experts out of `quantize_base`, as transformers does."""

    def __post_init__(self) -> None:
        for key, value in USUAL_LORA.items():
            if getattr(self, key) is None and not self.init_from:
                object.__setattr__(self, key, value)


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    batch_size: Count = 32
    """Examples in an optimizer step, over all workers. Under `grpo`, prompts."""
    epochs: Count = 1
    """Passes over the data."""
    max_steps: OptionalCount = None
    """When set, it wins over `epochs` and wraps around the data."""
    eval_every: OptionalCount = None
    """Steps between evaluations. With evaluation data the last step is always evaluated."""
    evals_per_epoch: OptionalCount = None
    """In place of `eval_every`: evaluate this often in each epoch, the last time at its end."""
    eval_samples: Annotated[int, NOT_NEGATIVE] = 0
    """At each evaluation, answer the first so many prompts of each set, for a table in MLflow. With
    `rewards`, 0 shows eight."""
    eval_prompts: OptionalCount = None
    """With `rewards`: score the answers to only the first so many prompts of each set."""
    best_metric: str | None = None
    """What decides the best step: `eval_loss`, `eval_loss/NAME`, `eval_reward` or `eval_reward/NAME`. By
    default the first, or `eval_reward` if the rewards train."""
    target_eval_loss: Annotated[float | None, NOT_NEGATIVE] = None
    """Finish at the first evaluation whose loss is this or lower."""
    patience: OptionalCount = None
    """Finish after this many evaluations in a row without a new best step, and give that as the result."""
    stop_after_step: OptionalCount = None
    """Save and pause here. The schedule is untouched."""
    branch_from: str | None = None
    """A checkpoint folder of another run. This run begins at that step, with its weights, its optimizer state
    and, if the data is the same, its place in the data."""
    branch_digest: str | None = None
    """rayft writes this into a branch's `config.yaml`, to say which checkpoint `branch_from` stood for. With
    it, the branch continues whatever is at that path."""


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    lr: Annotated[float | None, NOT_NEGATIVE] = None
    """AdamW's peak learning rate. By default 2e-4 with LoRA or from random weights, and 2e-5 for all weights.
    For preference tuning and `grpo`, 1e-5 and 1e-6."""
    embedding_lr_factor: Annotated[float, POSITIVE] = 1.0
    """Multiplies the rate of the token embeddings and the output head, where those are trained."""
    lora_b_lr_factor: Annotated[float, POSITIVE] = 1.0
    """Multiplies the rate of each adapter's B matrix (LoRA+)."""
    betas: Annotated[tuple[float, float], FRACTION] = (0.9, 0.999)
    """Decay rates of Adam's two moments."""
    eps: Annotated[float, POSITIVE] = 1e-8
    """Added to Adam's denominator."""
    weight_decay: Annotated[float, NOT_NEGATIVE] = 0.0
    """Decoupled weight decay."""
    decay_norms_and_biases: bool = True
    """`false` keeps weight decay off norms, biases and any other parameter of one dimension."""
    max_grad_norm: Annotated[float | None, NOT_NEGATIVE] = 1.0
    """Gradients are clipped to this norm. `null` or 0 turns clipping off."""
    schedule: Literal["constant", "linear", "cosine", "step"] = "cosine"
    """`linear` and `cosine` fall to zero as in transformers; `step` decays once per epoch."""
    warmup_steps: Annotated[int, NOT_NEGATIVE] = 0
    """Steps over which the rate rises from zero."""
    warmup_fraction: Annotated[float | None, FRACTION] = None
    """In place of `warmup_steps`: this share of the run's steps, rounded up."""
    min_lr_fraction: Annotated[float, FRACTION] = 0.0
    """The share of `lr` at which `linear` and `cosine` end, and below which `step` does not go."""
    step_decay: Annotated[float, POSITIVE] = 0.85
    """What the `step` schedule multiplies the rate by after each epoch."""


@dataclass(frozen=True, kw_only=True)
class ParallelConfig:
    strategy: Literal["fsdp", "zero3"] = "fsdp"
    """PyTorch's FSDP2 or DeepSpeed's ZeRO-3."""
    workers: Annotated[Literal["auto"] | int | tuple[int, int], COUNT] = "auto"
    """A count, or `[min, max]` for an elastic run. `auto` takes every GPU, or one worker per CPU node."""
    device: Literal["auto", "cpu", "gpu", "hpu"] = "auto"
    """What each worker takes one of. `gpu` waits for GPUs. `auto` does too if the cluster has them, its
    autoscaler offers them or the run has used them before. Otherwise it takes CPUs."""
    micro_batch_tokens: Annotated[Literal["auto"] | int, COUNT] = "auto"
    """Tokens in one forward pass of one worker. A longer example goes alone."""
    activation_checkpointing: Literal["auto"] | bool = "auto"
    """Recompute each block in the backward pass. `auto` recomputes as few blocks as memory allows."""
    reshard: Literal["auto"] | bool = "auto"
    """`false` keeps the whole model on each worker, and reduces gradients once a step. The optimizer stays
    sharded. `auto` does so when it fits. ZeRO-3 and `offload` always reshard."""
    sequence: Annotated[Literal["auto"] | int, COUNT] = "auto"
    """Sequence parallelism: how many workers split an example that is too long for one. `auto` takes as
    few as will do, and 1 turns it off."""
    hybrid: bool = False
    """Shard within a node and replicate across nodes. FSDP only."""
    offload: bool = False
    """Keep weights and optimizer state in host memory."""
    in_process: bool = False
    """Train with one worker in the calling process, without Ray: for a debugger or a notebook."""
    max_wait_s: Annotated[float, NOT_NEGATIVE] = 1800.0
    """How long to wait while the cluster has too few workers."""
    max_failures: Annotated[int, NOT_NEGATIVE] = 5
    """Failures in a row that are retried. A new checkpoint resets the count."""


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig:
    every_steps: OptionalCount = None
    """Steps between saves. By default the interval follows from what a save costs."""
    keep: Count = 2
    """How many of the latest checkpoints to keep. Those at which the run finished are kept besides."""
    keep_best: bool = True
    """Also save and keep the best step by `train.best_metric`. If `data.eval` changes, the best step on
    each data stays. With `train.patience` this is done in any case."""
    keep_samples: Annotated[int | None, NOT_NEGATIVE] = 100
    """How many of the latest steps keep their [samples](../guides/reinforcement-learning.md#stored-samples).
    `null` keeps all. Those that a restart could replay stay in any case."""


@dataclass(frozen=True, kw_only=True)
class MlflowConfig:
    uri: str | None = None
    """The tracking server. By default `MLFLOW_TRACKING_URI`, else sqlite in `<storage>/mlflow.db`."""
    experiment: str = "rayft"
    """The MLflow experiment that holds the run."""
    register_as: str | None = None
    """Register each result under this name in MLflow's model registry."""
    tags: dict[str, str] = field(default_factory=dict)
    """Tags for the MLflow run, such as `{team: search}`."""
    upload_limit_gb: Annotated[float, NOT_NEGATIVE] = 2.0
    """A whole model that is larger stays in the run's folder, and MLflow's model refers to it there.
    An adapter is always uploaded."""


@dataclass(frozen=True, kw_only=True)
class WandbConfig:
    project: str | None = None
    """Also send the metrics to this project in Weights & Biases. Needs the package `wandb`."""
    entity: str | None = None
    """The team or user that owns the project. By default the one of the API key."""


@dataclass(frozen=True, kw_only=True)
class K8sConfig:
    image: str = "rayft:0.1.0"
    """The container image of the head and the workers. `make image` builds the default."""
    instance_type: str = "p5.48xlarge"
    """The EC2 type of the workers' nodes. It decides each pod's GPUs, EFA devices, CPUs and memory."""
    spot: bool = True
    """Let workers run on spot nodes. `false` keeps them on on-demand nodes, where the head always is."""
    efa: bool = True
    """Use EFA, AWS's fast network between nodes, if the type has it. `false` is for nodes without."""
    service_account: str = "rayft"
    """The pods' service account, whose role gives them access to the bucket."""
    secret: str = "rayft"
    """A Secret whose entries, such as `HF_TOKEN`, become variables in every pod. It need not exist."""
    env: dict[str, str] = field(default_factory=dict)
    """More variables for every pod, such as `AWS_ENDPOINT_URL`. They show in the manifest: no secrets."""
    volume_claim: str | None = None
    """A ReadWriteMany claim to mount at `/mnt/shared` in every pod, for storage, data or a model."""
    cluster: str = "rayft"
    """The EKS cluster's name, for `--eksctl`."""
    region: str = "us-east-2"
    """Its AWS region, for `--eksctl`. Keep the bucket in the same one."""
    zones: tuple[str, ...] = ()
    """Two or more of the region's zones, for `--eksctl`. The nodes go in the first. By default a and b."""


@dataclass(frozen=True, kw_only=True)
class Config:
    """Everything about a run. Only `model.name` and `data.train` have no default."""

    name: str = "default"
    """The run's name, and its folder under `storage`."""
    storage: str = "runs"
    """A folder that every node can reach, or `s3://bucket/prefix`."""
    seed: Annotated[int, Interval(0, below=2**63)] = 0
    """Decides the order of the data, the initial weights and dropout."""
    model: ModelConfig
    lora: LoraConfig | None = LoraConfig()
    """`lora: null` trains all weights."""
    objective: ObjectiveConfig = ObjectiveConfig()
    rewards: RewardSettings = ()
    """[Functions that score answers](../guides/rewards.md), each as its `function` below or as a mapping. At
    each evaluation they score the model's answers to the evaluation prompts."""
    sampling: SamplingConfig = SamplingConfig()
    data: DataConfig
    train: TrainConfig = TrainConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    parallel: ParallelConfig = ParallelConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    mlflow: MlflowConfig = MlflowConfig()
    wandb: WandbConfig = WandbConfig()
    tensorboard: bool = False
    """Also write the metrics for TensorBoard, to `tensorboard/` in the run's folder. Needs that package."""
    k8s: K8sConfig = K8sConfig()

    def __post_init__(self) -> None:
        object.__setattr__(self, "rewards", as_rewards(self.rewards))


def keeps_best(config: Config) -> bool:
    """With `train.patience` the best step may become the result, so it is kept in any case."""
    return config.checkpoint.keep_best or config.train.patience is not None


def total_steps(config: Config, steps_per_epoch: int, steps_on_other_data: int = 0) -> int:
    return config.train.max_steps or steps_on_other_data + config.train.epochs * steps_per_epoch

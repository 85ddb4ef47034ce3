"""Fine-tune Hugging Face models on a Ray cluster whose machines come and go.

The names in `__all__` are the public interface. Everything in the submodules may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from rayft.config.data import Columns, DataConfig, Source
from rayft.config.sections import (
    CheckpointConfig,
    Config,
    K8sConfig,
    LoraConfig,
    MlflowConfig,
    ModelConfig,
    ObjectiveConfig,
    OptimizerConfig,
    ParallelConfig,
    Reward,
    SamplingConfig,
    TrainConfig,
    WandbConfig,
)
from rayft.errors import InputError, Interrupted, RayftError, Stop, TrainingError

if TYPE_CHECKING:
    from rayft.cli.train import main
    from rayft.config.loading import load_config
    from rayft.export.exporting import Export, export_run
    from rayft.inference.generation import Generation, generate
    from rayft.launch.batch_inference import GeneratedFile, generate_file
    from rayft.launch.driver import train
    from rayft.launch.ending import finish
    from rayft.launch.evaluation import Evaluation, evaluate
    from rayft.run.results import Result
    from rayft.run.status import RunSummary, status

# Imported on first use, so that a worker that needs only the engine needs none of their dependencies.
_HOMES = {
    "Evaluation": "rayft.launch.evaluation",
    "Export": "rayft.export.exporting",
    "GeneratedFile": "rayft.launch.batch_inference",
    "Generation": "rayft.inference.generation",
    "Result": "rayft.run.results",
    "evaluate": "rayft.launch.evaluation",
    "export_run": "rayft.export.exporting",
    "finish": "rayft.launch.ending",
    "generate": "rayft.inference.generation",
    "generate_file": "rayft.launch.batch_inference",
    "load_config": "rayft.config.loading",
    "main": "rayft.cli.train",
    "status": "rayft.run.status",
    "RunSummary": "rayft.run.status",
    "train": "rayft.launch.driver",
}

__all__ = [
    "CheckpointConfig",
    "Columns",
    "Config",
    "DataConfig",
    "Evaluation",
    "Export",
    "GeneratedFile",
    "Generation",
    "InputError",
    "Interrupted",
    "K8sConfig",
    "LoraConfig",
    "MlflowConfig",
    "ModelConfig",
    "ObjectiveConfig",
    "OptimizerConfig",
    "ParallelConfig",
    "RayftError",
    "Result",
    "Reward",
    "RunSummary",
    "SamplingConfig",
    "Source",
    "Stop",
    "TrainConfig",
    "TrainingError",
    "WandbConfig",
    "evaluate",
    "export_run",
    "finish",
    "generate",
    "generate_file",
    "load_config",
    "main",
    "status",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rayft' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)

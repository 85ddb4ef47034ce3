"""The accelerator, its driver, and whether a model can really take a step on it. These run isolated."""

from collections.abc import Iterator

from rayft.environment.findings import Finding, shown_size
from rayft.environment.nvidia import nvidia_gpus

_CHECK = "accelerator"
_TORCH_BUILDS = "https://pytorch.org/get-started/locally lists the builds"


def check_accelerator() -> Iterator[Finding]:
    import torch

    driver = next((gpu.driver for gpu in nvidia_gpus()), None)
    if not torch.accelerator.is_available():
        yield without_accelerator(torch.__version__, torch.version.cuda, driver)
        return
    module = torch.get_device_module()
    name = module.get_device_name(0) if hasattr(module, "get_device_name") else module.__name__
    _, total = torch.accelerator.get_memory_info(0)
    details = [f"{torch.accelerator.device_count()} x {name}, {shown_size(total)} each"]
    details += [f"driver {driver}"] if driver else []
    details += [f"torch built for CUDA {torch.version.cuda}"] if torch.version.cuda else []
    yield Finding(_CHECK, "ok", "; ".join(details) + ".")


def without_accelerator(torch_version: str, cuda_build: str | None, driver: str | None) -> Finding:
    """Why torch sees no accelerator: there is none, or torch and the driver do not go together."""
    if driver is None:
        return Finding(_CHECK, "ok", "None: training runs on the CPU.")
    if cuda_build is None:
        message = f"This machine has an NVIDIA GPU, but torch {torch_version} was built without CUDA."
        return Finding(_CHECK, "error", message, f"Install a CUDA build of torch ({_TORCH_BUILDS}).")
    return Finding(
        _CHECK,
        "error",
        f"torch was built for CUDA {cuda_build} and cannot use the GPU with driver {driver}.",
        f"If `nvidia-smi` shows a CUDA version below {cuda_build.partition('.')[0]}, update the driver or "
        f"install torch for that version ({_TORCH_BUILDS}).",
    )


def check_step(precision: str) -> Iterator[Finding]:
    """A forward and backward pass of a tiny Llama on each device."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    from rayft.engine.device import has_fast_bf16
    from rayft.models.precision import DTYPES, resolved_precision

    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if accelerator else 0
    devices = [torch.device(accelerator.type, index) for index in range(count)] if accelerator else []
    devices = devices or [torch.device("cpu")]
    precision = resolved_precision(precision, has_fast_bf16(devices[0]))
    architecture = LlamaConfig(
        vocab_size=128, hidden_size=64, intermediate_size=128, num_hidden_layers=1, num_attention_heads=2
    )
    for device in devices:
        model = LlamaForCausalLM(architecture).to(device, DTYPES[precision])
        tokens = torch.arange(32, device=device).view(2, 16)
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        if not all(value.isfinite().all() for value in (loss, *(item.grad for item in model.parameters()))):
            message = f"A forward and backward pass in {precision} on {device} gave NaN or infinity."
            yield Finding(
                "step", "error", message, "Try model.precision=fp32; if that fails too, replace the node."
            )
            return
    yield Finding("step", "ok", f"A forward and backward pass works in {precision} on {devices[0].type}.")

"""The single checks of devices, network, model, MLflow, storage and space. None downloads or logs anything.

All but the check of space run in a process of their own, and import their libraries there.
"""

import contextlib
import datetime
import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from rayft.errors import RayftError
from rayft.host import nvidia_gpus
from rayft.packages import Finding, Level
from rayft.storage.location import open_folder
from rayft.text import counted, in_one_line, shown_size

_TORCH_BUILDS = "https://pytorch.org/get-started/locally lists the builds"

ALL_REDUCE_TIMEOUT_S = 90
_ELEMENTS = {"cpu": 2**22, "accelerator": 2**26}  # 16 and 256 MiB: enough to hide the latency
_ROUNDS = 5

_WEIGHTS = "model.safetensors"
_WEIGHT_INDEX = "model.safetensors.index.json"
_HUB_TIMEOUT_S = 15

_NETWORK_DISK_LAG_S = 5  # an NFS client may remember for a while that a file was not there

_LITTLE_SHARED_MEMORY = 2**30
_LITTLE_DISK = 5 * 2**30
_RAY_REFUSES_TO_SPILL_ABOVE = 0.95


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
    yield Finding("accelerator", "ok", "; ".join(details) + ".")


def without_accelerator(torch_version: str, cuda_build: str | None, driver: str | None) -> Finding:
    """Explain why torch sees no accelerator: there is none, or torch and the driver do not go together."""
    if driver is None:
        return Finding("accelerator", "ok", "None: training runs on the CPU.")
    if cuda_build is None:
        message = f"This machine has an NVIDIA GPU, but torch {torch_version} was built without CUDA."
        return Finding("accelerator", "error", message, f"Install a CUDA build of torch ({_TORCH_BUILDS}).")
    return Finding(
        "accelerator",
        "error",
        f"torch was built for CUDA {cuda_build} and cannot use the GPU with driver {driver}.",
        f"If `nvidia-smi` shows a CUDA version below {cuda_build.partition('.')[0]}, update the driver or "
        f"install torch for that version ({_TORCH_BUILDS}).",
    )


def check_step(precision: str) -> Iterator[Finding]:
    """Run a forward and backward pass of a tiny Llama on each device."""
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


def all_reduce(
    address: str, rank: int, ranks: int, device_index: int | None, nodes: int
) -> Iterator[Finding]:
    with tempfile.TemporaryDirectory(prefix="rayft-nccl-") as folder:
        log = Path(folder, "log")
        os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT,NET", NCCL_DEBUG_FILE=str(log))
        backend, bytes_per_s = _measure(address, rank, ranks, device_index)
        if nodes > 1 and device_index == 0 and log.exists():
            yield from efa_use(efa_devices(Path("/sys/class/infiniband")), log.read_text(errors="replace"))
    if rank == 0:
        speed = f"{bytes_per_s / 1e9:.2f} GB/s bus bandwidth"
        yield Finding(
            "all-reduce", "ok", f"{ranks} ranks on {counted(nodes, 'node')} over {backend}: {speed}."
        )


def _measure(address: str, rank: int, ranks: int, device_index: int | None) -> tuple[str, float]:
    import torch
    import torch.distributed as dist

    device = torch.device("cpu")
    if device_index is not None:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        if accelerator is None:
            raise RuntimeError("Ray counts a GPU on this node, but torch sees none")
        torch.accelerator.set_device_index(device_index)
        device = torch.device(accelerator.type, device_index)
    backend = dist.get_default_backend_for_device(device)
    timeout = datetime.timedelta(seconds=ALL_REDUCE_TIMEOUT_S)
    dist.init_process_group(backend, f"tcp://{address}", timeout, world_size=ranks, rank=rank)
    values = torch.full(
        (_ELEMENTS["cpu" if device_index is None else "accelerator"],), rank + 1.0, device=device
    )
    dist.all_reduce(values)
    if not bool((values == ranks * (ranks + 1) / 2).all()):
        raise RuntimeError("the sum came out wrong")
    start = time.perf_counter()
    for _ in range(_ROUNDS):
        dist.all_reduce(values)
    values[0].item()  # waits for the device
    seconds = (time.perf_counter() - start) / _ROUNDS
    dist.destroy_process_group()
    # As nccl-tests counts it, so that figures for different numbers of ranks compare.
    return backend, values.nbytes / seconds * 2 * (ranks - 1) / ranks


def efa_devices(infiniband: Path) -> int:
    return sum(driver.resolve().name == "efa" for driver in infiniband.glob("*/device/driver"))


def efa_use(devices: int, nccl_log: str) -> Iterator[Finding]:
    if not devices:
        return
    if re.search(r"selected provider is efa", nccl_log, re.IGNORECASE):
        yield Finding("efa", "ok", f"NCCL uses EFA; this node has {counted(devices, 'device')}.")
        return
    network = re.search(r"Using network (.+)", nccl_log)
    yield Finding(
        "efa",
        "warning",
        f"NCCL does not use EFA. It uses {network[1].strip() if network else 'no network'}, though this node "
        f"has {counted(devices, 'EFA device')}.",
        "Install libfabric and aws-ofi-nccl in the image, and request vpc.amazonaws.com/efa for the pod.",
    )


def check_model(name: str, revision: str | None, pretrained: bool) -> Iterator[Finding]:
    if name.startswith("s3://") or Path(name).is_dir():
        yield _in_folder(name, pretrained)
    elif name.startswith(("/", ".", "~")) or name.count("/") > 1:
        yield _model_finding(
            "error", f"There is no folder {name}.", "Mount it on every node, or give a hub id."
        )
    else:
        yield _on_hub(name, revision, pretrained)


def _model_finding(level: Level, message: str, remedy: str = "") -> Finding:
    return Finding("model", level, message, remedy)


def _missing_file(has: Callable[[str], object], read: Callable[[str], bytes], pretrained: bool) -> str | None:
    needed = ["config.json"]
    if pretrained and not has(_WEIGHTS):
        index = json.loads(read(_WEIGHT_INDEX)) if has(_WEIGHT_INDEX) else None
        needed += sorted(set(index["weight_map"].values())) if index else [_WEIGHTS]
    return next((name for name in needed if not has(name)), None)


def _in_folder(name: str, pretrained: bool) -> Finding:
    try:
        folder = open_folder(name)
        missing = _missing_file(folder.exists, folder.read, pretrained)
    except RayftError as error:
        cause, _, remedy = str(error).partition("\n")
        return _model_finding("error", cause, remedy)
    if missing and folder.exists("adapter_config.json"):
        return _model_finding(
            "error", f"{folder} is an adapter.", "It goes in lora.init_from; name its base model."
        )
    if missing:
        remedy = "The folder must hold a model as save_pretrained writes it, with safetensors weights."
        return _model_finding("error", f"{folder} has no {missing}.", remedy)
    return _model_finding("ok", f"{folder} holds a model.")


def _on_hub(name: str, revision: str | None, pretrained: bool) -> Finding:
    import huggingface_hub as hub
    from huggingface_hub import errors

    def cached(file: str) -> str:
        path = hub.try_to_load_from_cache(name, file, revision=revision)
        return path if isinstance(path, str) else ""

    try:
        in_cache = not _missing_file(cached, lambda file: Path(cached(file)).read_bytes(), pretrained)
        if in_cache and hub.is_offline_mode():
            return _model_finding("ok", f"{name} is in the cache, and the hub is switched off.")
        # A gated model's description is public: only asking for a file shows whether access was granted.
        hub.get_hf_file_metadata(
            hub.hf_hub_url(name, "config.json", revision=revision), timeout=_HUB_TIMEOUT_S
        )
        if in_cache:
            return _model_finding("ok", f"{name} is reachable, and in the cache.")
        files = hub.model_info(name, revision=revision, files_metadata=True, timeout=_HUB_TIMEOUT_S).siblings
    except errors.HFValidationError:
        return _model_finding("error", f"{name} is neither a folder nor a hub id.", "Correct model.name.")
    except errors.OfflineModeIsEnabled:
        remedy = f"Unset HF_HUB_OFFLINE, or first run: hf download {name}"
        return _model_finding("error", f"{name} is not in the cache, and HF_HUB_OFFLINE is set.", remedy)
    except Exception as error:
        cause, remedy = _refusal(error, name, revision)
        if in_cache:
            return _model_finding(
                "warning", f"{cause} This machine has it in its cache; a new node will not.", remedy
            )
        return _model_finding("error", cause, remedy)
    sizes = {file.rfilename: file.size or 0 for file in files or []}
    return (
        _download(name, sizes, Path(hub.constants.HF_HUB_CACHE))
        if pretrained
        else _model_finding("ok", f"{name} is reachable.")
    )


def _refusal(error: Exception, name: str, revision: str | None) -> tuple[str, str]:
    from huggingface_hub import errors, get_token

    set_token = "Set HF_TOKEN on every node."
    if isinstance(error, errors.GatedRepoError):
        terms = f"Accept its terms at https://huggingface.co/{name}."
        if get_token():
            return f"{name} is gated, and the token that is set has no access to it.", terms
        return f"{name} is gated, and no token is set.", f"{terms} {set_token}"
    if isinstance(error, errors.RepositoryNotFoundError):
        if get_token():
            return f"The hub has no {name} that this token may read.", "Check model.name and HF_TOKEN."
        return (
            f"The hub has no public {name}, and no token is set.",
            f"Check model.name. If it is private: {set_token}",
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name} has no revision {revision}.", "Set model.revision to a branch, tag or commit."
    if isinstance(error, errors.EntryNotFoundError):
        return f"{name} has no config.json.", "Name a transformers model; an adapter goes in lora.init_from."
    remedy = "Check the network, HF_ENDPOINT and any proxy, or give model.name a folder."
    return f"Cannot reach the hub for {name}: {in_one_line(error)}", remedy


def _download(name: str, sizes: dict[str, int], cache: Path) -> Finding:
    if _WEIGHTS not in sizes and _WEIGHT_INDEX not in sizes:
        remedy = "rayft loads no pickled (.bin) weights. Save the model again with save_pretrained."
        return _model_finding("error", f"{name} has no safetensors weights.", remedy)
    shards = (
        size for file, size in sizes.items() if file.startswith("model") and file.endswith(".safetensors")
    )
    needed, free = sizes.get(_WEIGHTS) or sum(shards), _free_bytes(cache)
    if needed > free:
        message = f"{name} is {shown_size(needed)}, but {cache} has {shown_size(free)} free."
        return _model_finding("error", message, "Free some space, or point HF_HOME at a larger disk.")
    return _model_finding("ok", f"{name} is reachable: {shown_size(needed)} to download.")


def check_mlflow(uri: str) -> Iterator[Finding]:
    if not uri.startswith(("http://", "https://", "databricks", "arn:")):
        # Opening a database would create or migrate it.
        yield Finding("mlflow", "skipped", f"{uri} is not a server, and is opened only by a run.")
        return
    os.environ.update(MLFLOW_HTTP_REQUEST_MAX_RETRIES="0", MLFLOW_HTTP_REQUEST_TIMEOUT="15")
    from mlflow.tracking import MlflowClient

    MlflowClient(uri).search_experiments(max_results=1)
    yield Finding("mlflow", "ok", f"{uri} answers.")


def leave_mark(storage: str, marks: str, machine: int) -> list[Finding]:
    (open_folder(storage) / marks).write(str(machine), marks.encode())
    return []


def read_marks(storage: str, marks: str, machines: list[int]) -> Iterator[Finding]:
    """Check that all machines see one storage: each has left a mark, and reads those of the others."""
    folder = open_folder(storage) / marks
    deadline = time.monotonic() + _NETWORK_DISK_LAG_S
    while unseen := {str(machine) for machine in machines} - set(folder.children()):
        if time.monotonic() > deadline:
            others = counted(len(unseen), "other node")
            message = f"{storage} is not shared: what {others} wrote there is not visible."
            yield Finding(
                "storage", "error", message, "Set storage to s3://... or a disk that every node mounts."
            )
            return
        time.sleep(0.5)
    if any(folder.read(str(machine)) != marks.encode() for machine in machines):
        raise OSError("a file came back changed")
    room = f", with {shown_size(_free_bytes(folder.local_path))} free" if folder.local_path else ""
    yield Finding("storage", "ok", f"{storage} can be written and read{room}.")


def remove_marks(storage: str, marks: str, new_folders: list[str]) -> list[Finding]:
    (open_folder(storage) / marks).delete_all()
    for folder in new_folders:
        with contextlib.suppress(OSError):
            Path(folder).rmdir()
    return []


def folders_to_create(storage: str) -> list[str]:
    """Return the folders that writing to the storage would create, innermost first."""
    if storage.startswith("s3://") or not (path := open_folder(storage).local_path):
        return []
    return [str(folder) for folder in (path, *path.parents) if not os.path.lexists(folder)]


def check_space() -> Iterator[Finding]:
    if (shared := Path("/dev/shm")).is_dir():
        yield shared_memory(shutil.disk_usage(shared).free)
    folder = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    total, _, free = shutil.disk_usage(_nearest_existing(Path(folder)))
    yield scratch_disk(folder, free, total)


def shared_memory(free: int) -> Finding:
    message = f"/dev/shm has {shown_size(free)} free."
    if free >= _LITTLE_SHARED_MEMORY:
        return Finding("shm", "ok", message)
    remedy = "docker run --shm-size=16g; on Kubernetes, mount an emptyDir with `medium: Memory` there."
    return Finding("shm", "warning", f"{message} NCCL and Ray's object store need more.", remedy)


def scratch_disk(folder: str, free: int, total: int) -> Finding:
    message = f"{folder} has {shown_size(free)} free of {shown_size(total)}."
    if free >= max(_LITTLE_DISK, total * (1 - _RAY_REFUSES_TO_SPILL_ABOVE)):
        return Finding("disk", "ok", message)
    remedy = "Free some space, or point RAY_TMPDIR at a larger disk."
    return Finding("disk", "warning", f"{message} Ray keeps its logs and spilled data there.", remedy)


def _free_bytes(path: Path) -> int:
    return shutil.disk_usage(_nearest_existing(path)).free


def _nearest_existing(path: Path) -> Path:
    return next(place for place in (path, *path.absolute().parents) if place.exists())

"""A run's data and results, as its tracker is told of them."""

import dataclasses
import hashlib
import json
import re
from pathlib import PurePosixPath

from rayft.config.data import STORED_PREFIX, DataConfig, Source, listed
from rayft.data.store.prepared import PreparedData, ShardSet
from rayft.models.hub import CONFIG
from rayft.run.inputs.content import MODEL, Inputs, config_hash, model_hashes
from rayft.run.record import RunRecord
from rayft.run.results import FINAL, is_whole, results_of, standard_files
from rayft.storage.folder import Folder
from rayft.storage.hashing import FileHash, hash_cache, sha256_of
from rayft.storage.location import open_folder
from rayft.text import without_secrets
from rayft.tracking.backends.protocol import DatasetUsed, ResultFiles
from rayft.tracking.log import history
from rayft.tracking.log.events import End
from rayft.tracking.log.runlog import RunLog


def tracked_results(run: Folder, record: RunRecord, log: RunLog) -> list[ResultFiles]:
    """By step, but with the one that the run last finished with at the end."""
    results = {}
    for one in results_of(run):
        sizes = (
            {name: file.size for name, file in one.files.items()} if one.checkpoint else _model_in(one.uri)
        )
        result = ResultFiles(one.step, one.uri, sizes, one.checkpoint)
        results[one.step] = _with_hashes(result, run, record, one.files)
    end, final = history.ending(log.events()), run / FINAL
    if end and end.final and end.result is None and end.step not in results and is_whole(final):
        results[end.step] = _with_hashes(
            ResultFiles(end.step, final.uri, _model_in(final.uri)), run, record, {}
        )
    finishes = [one.result_step or one.step for one in log.events() if isinstance(one, End) and one.final]
    return sorted(results.values(), key=lambda one: ([one.step] == finishes[-1:], one.step))


def _with_hashes(
    result: ResultFiles, run: Folder, record: RunRecord, known: dict[str, FileHash]
) -> ResultFiles:
    """Adds what identifies the weights that a loader may have to find by their path."""
    model, storage = record.config.model, record.config.storage
    if not result.is_adapter:
        folder, cache = open_folder(result.uri), hash_cache(storage)
        hashes = {
            name: known[name].sha256 if name in known else sha256_of(folder, name, cache)
            for name in result.files
            if name.endswith(".safetensors")
        }
        return result._replace(hashes=hashes | {CONFIG: config_hash(folder.read(CONFIG))})
    if record.resolved.contents.get(MODEL) is None:  # a hub model, which its commit identifies
        return result
    base = Inputs(run, record).model(model.name, with_tokenizer=False)
    hashes = model_hashes(dataclasses.replace(model, name=base), storage)
    return result._replace(base=base, hashes=hashes)


def _model_in(uri: str) -> dict[str, int]:
    """An earlier release wrote only `final/`, with no list that tells its files from the user's."""
    sizes = (folder := open_folder(uri)).files()
    return {name: sizes[name] for name in standard_files(sizes, folder.read)}


def tracked_datasets(config: DataConfig, data: PreparedData) -> list[DatasetUsed]:
    """One for each source. Only sources with weights are prepared apart, and so counted apart."""
    train, evaluation = listed(config.train), listed(config.eval)
    groups = [[source] for source in train] if len(data.train) == len(train) else [train] * len(data.train)
    sets = [(shards, group, "training", "") for shards, group in zip(data.train, groups, strict=True)]
    by_cache = {shards.cache: group for shards, group, _, _ in sets}
    for shards in data.eval:
        named = [source for source in evaluation if source.name == shards.title]
        held_out = [] if evaluation else by_cache.get(shards.cache, train)
        sets.append((shards, named or held_out, "evaluation", " (held out)" if held_out else ""))
    return [
        _dataset(source, shards, context, suffix, is_alone=len(group) == 1)
        for shards, group, context, suffix in sets
        for source in group
    ]


def _dataset(source: Source, shards: ShardSet, context: str, suffix: str, *, is_alone: bool) -> DatasetUsed:
    path = str(source.path).removeprefix("file://")
    place: dict[str, object]
    if path.startswith(STORED_PREFIX):
        kind, name, place = "code", path, {"tags": {"rayft.data": path}}
    elif path.startswith(("/", "s3://")):
        # MLflow resolves a file or a folder, so a glob is given as the folder that it searches.
        uri = path if path in shards.files else re.sub(r"/[^/]*[*?[].*", "", path)
        kind, place = "s3" if path.startswith("s3://") else "local", {"uri": uri}
        name = "/".join(PurePosixPath(path).parts[1:][-2:])
    else:
        kind, name = "hugging_face", " ".join(filter(None, [path, source.config]))
        split = source.split or ("train" if context == "training" or suffix else None)
        place = {"path": path, "config_name": source.config, "split": split, "revision": source.revision}
    name = source.name or " ".join(filter(None, [name, source.split])) + suffix
    counts = {"num_rows": shards.examples, "num_tokens": shards.tokens}
    profile = counts if is_alone else {"with_other_sources": counts}
    # MLflow takes datasets of one name and digest for the same. The cache is named after its content.
    identity = json.dumps([PurePosixPath(shards.cache).name, shards.name, place])
    digest = hashlib.sha256(identity.encode()).hexdigest()[:32]
    texts = without_secrets(json.dumps(place)), json.dumps(profile)
    return DatasetUsed(without_secrets(name)[:400], digest, kind, *texts, context)

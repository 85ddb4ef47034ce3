"""Tokenizing on the whole cluster.

The driver reads the files, since it may be alone in seeing them, and hands Ray Data a wave of chunks at a
time, so that memory does not grow with the data.
"""

import dataclasses
import itertools
import json
import os
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import ray

from rayft.data.encoding.recipe import Recipe
from rayft.data.encoding.tokenizing import Tokenized, tokenize
from rayft.data.ray_data import map_blocks
from rayft.data.reading.chunks import Chunk
from rayft.data.reading.row_format import RowFormat
from rayft.data.store.examples import ENTRY, TOKEN, Examples
from rayft.errors import DataError

_CHUNKS_PER_TASK_SLOT = 48
_LARGEST_WAVE = 2048


def tokenize_on_cluster(chunks: Iterable[Chunk], recipe: Recipe) -> Iterator[Tokenized]:
    chunks = iter(chunks)
    while True:
        # With no CPU free, as on a head whose workers are yet to come, tasks ask for none rather than wait.
        free = ray.available_resources().get("CPU", 0) >= 1
        tasks = int(ray.cluster_resources()["CPU"]) if free else min(2, os.cpu_count() or 1)
        wave, fault = [], None
        try:
            for chunk in itertools.islice(chunks, min(tasks * _CHUNKS_PER_TASK_SLOT, _LARGEST_WAVE)):
                wave.append(_chunk_block(chunk))
        except DataError as error:
            fault = error  # a bad row before this place is reported first, as it is without a cluster
        finished = not wave
        if wave:
            for table in map_blocks(_tokenize_block, recipe, wave, tasks=tasks, num_cpus=int(free)):
                yield from map(_tokenized, table.to_pylist())
        if fault:
            raise fault
        if finished:
            return


def _chunk_block(chunk: Chunk) -> pa.Table:
    """One row, so that Ray Data neither splits the chunk nor needs files to agree on a schema."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, chunk.table.schema) as writer:
        writer.write_table(chunk.table)
    facts = json.dumps([chunk.file, dataclasses.asdict(chunk.row_format), chunk.first_row, chunk.progress])
    return pa.table({"facts": [facts], "rows": pa.array([sink.getvalue().to_pybytes()], pa.large_binary())})


def _tokenize_block(recipe: Recipe, block: pa.Table) -> pa.Table:
    results = []
    for row in block.to_pylist():
        file, row_format, first_row, progress = json.loads(row["facts"])
        table = pa.ipc.open_stream(row["rows"]).read_all()
        result = tokenize(Chunk(file, RowFormat(**row_format), table, first_row, progress), recipe)
        facts = {name: value for name, value in vars(result).items() if name != "examples"}
        entries, tokens = result.examples.entries.tobytes(), result.examples.tokens.tobytes()
        results.append({"facts": json.dumps(facts), "entries": entries, "tokens": tokens})
    return pa.Table.from_pylist(results)


def _tokenized(row: dict[str, bytes]) -> Tokenized:
    examples = Examples(np.frombuffer(row["entries"], ENTRY), np.frombuffer(row["tokens"], TOKEN))
    return Tokenized(examples=examples, **json.loads(row["facts"]))

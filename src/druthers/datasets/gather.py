"""Reading a log for `build`: its shards are scanned on every core, and their texts go to the spool."""

from collections.abc import Generator
from contextlib import closing
from functools import partial
from io import BytesIO

from druthers.cluster import Cluster
from druthers.datasets.spool import Spool
from druthers.datasets.tabulate import tabulate
from druthers.processes import forked_map, processes_for, shared_lock
from druthers.readers.entries import detect_side_files
from druthers.readers.files.shards import Part, parts_of
from druthers.readers.options import ReadOptions
from druthers.readers.scan import Scanned, scan
from druthers.readers.source import Rows
from druthers.readers.table import Log, merge_shards

PART_BYTES = 2**24


def gather(
    rows: Rows, options: ReadOptions, spool: Spool, clean: bool, cluster: Cluster | None = None
) -> Log:
    with closing(_scan_shards(rows, detect_side_files(rows, options), spool, clean, cluster)) as shards:
        return merge_shards(shards, rows)


def _scan_shards(
    rows: Rows, options: ReadOptions, spool: Spool, clean: bool, cluster: Cluster | None
) -> Generator[tuple[int, Scanned]]:
    """Each with the index of its file."""
    shards = [(file, part) for file, path in enumerate(rows.files) for part in parts_of(path, PART_BYTES)]
    store_batch = partial(tabulate, spool=spool, clean=clean)
    if cluster:
        results = cluster.map(partial(_scan_remotely, options, clean), (part for _, part in shards))
        for (file, _), (scanned, texts) in zip(shards, results, strict=True):
            text_offset = spool.add([texts])[0, 0]
            scanned.samples, scanned.scores = scanned.samples.copy(), scanned.scores.copy()
            for column in ("prompt_text", "answer_text", "feedback_text"):
                scanned.samples[column][:, 0] += text_offset
            yield file, scanned
    else:
        processes = processes_for(sum(path.stat().st_size for path in rows.files))
        spool.lock = shared_lock(processes)
        yield from forked_map(
            lambda shard: (shard[0], scan(shard[1], options, store_batch)), shards, processes
        )
    yield len(rows.files), scan(rows.in_memory(), options, store_batch)


def _scan_remotely(options: ReadOptions, clean: bool, part: Part) -> tuple[Scanned, bytes]:
    """A worker cannot reach the spool, so the texts come back with the columns."""
    texts = BytesIO()
    return scan(part, options, partial(tabulate, spool=Spool(texts), clean=clean)), texts.getvalue()

"""The files of Faiss's `write_index`, where the index holds its vectors unchanged."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin_server.cli.tables.formats.arrays import as_arrow
from nearkin_server.cli.tables.formats.source import Source
from nearkin_server.cli.tables.table import Table, numbered, rows_per_page
from nearkin_server.faiss_loader import faiss

_METRICS = {faiss.METRIC_L2: "l2", faiss.METRIC_L1: "l1", faiss.METRIC_INNER_PRODUCT: "dot"}


def read(source: Source) -> Table:
    with source.uncompressed().open("rb") as file:
        is_bits = file.read(2) == b"IB"
    try:
        outer = (faiss.read_index_binary if is_bits else faiss.read_index)(str(source.path))
    except (RuntimeError, MemoryError):
        raise ValueError("it is not a Faiss index, or its end is missing") from None

    def columns() -> Iterator[dict[str, Any]]:
        for ids, vectors in _rows(outer, is_bits):
            values = np.unpackbits(vectors, axis=1) if is_bits else vectors
            yield {"id": as_arrow(ids), "vector": as_arrow(values)}

    metric = "hamming" if is_bits else _METRICS.get(outer.metric_type, f"{outer.metric_type}")
    return Table(source.path, lambda: numbered(columns()), hints={"metric": metric, "id": "id"})


def _rows(index: Any, is_bits: bool) -> Iterator[tuple[NDArray[np.int64], NDArray[Any]]]:
    """Ids as the index's own search gives them, and their vectors."""
    index = (faiss.downcast_IndexBinary if is_bits else faiss.downcast_index)(index)
    step = rows_per_page(4 * index.d)
    if isinstance(index, faiss.IndexIDMap | faiss.IndexBinaryIDMap):
        names = faiss.vector_to_array(index.id_map)
        yield from ((names[ids], vectors) for ids, vectors in _rows(index.index, is_bits))
    elif isinstance(index, faiss.IndexHNSW | faiss.IndexBinaryHNSW):
        yield from _rows(index.storage, is_bits)
    elif isinstance(index, faiss.IndexRefine):
        yield from _rows(index.refine_index, is_bits)
    elif isinstance(index, faiss.IndexFlat | faiss.IndexBinaryFlat):
        for start in range(0, index.ntotal, step):
            count = min(step, index.ntotal - start)
            yield np.arange(start, start + count), index.reconstruct_n(start, count)
    elif type(index) is faiss.IndexIVFFlat:
        lists = index.invlists
        ids = np.concatenate(
            [np.empty(0, np.int64)]
            + [
                faiss.rev_swig_ptr(lists.get_ids(n), lists.list_size(n))
                for n in range(index.nlist)
                if lists.list_size(n)
            ]
        )
        ids.sort()
        index.set_direct_map_type(faiss.DirectMap.Hashtable)
        for start in range(0, len(ids), step):
            yield ids[start : start + step], index.reconstruct_batch(ids[start : start + step])
    else:
        raise ValueError(
            f"its {type(index).__name__} does not keep the vectors as they were added; import "
            "the vectors that it was built from"
        )

"""What `info` returns."""

from dataclasses import dataclass

from nearkin.core.columns import ColumnType
from nearkin.core.schema import IndexKind, MetricName
from nearkin.core.vectors import Dtype
from nearkin.scale import Scale


@dataclass(frozen=True)
class CollectionInfo:
    """The settings and state of a collection."""

    name: str
    #: Usable in place of the name. It never comes to mean another collection.
    uid: str
    aliases: tuple[str, ...]
    dim: int
    metric: MetricName
    dtype: Dtype
    scale: Scale | None
    shards: int
    replicas: int
    #: The recall target.
    recall: float
    #: The index that was asked for, at creation or by ``alter``.
    requested_index: IndexKind
    rows: int
    #: The type of ``"id"``, ``"label"`` and each metadata field.
    columns: dict[str, ColumnType]
    feature_names: tuple[str, ...]
    #: The index that serves most rows, and why.
    index: str
    index_reason: str
    #: Recall against exact search of ``recall_kind``, the worst kind of query among those with
    #: the collection's target. It was measured on ``recall_sample`` queries: live ones if
    #: ``recall_is_live``, else held-out rows. Where search is exact it is 1, with no sample.
    measured_recall: float
    recall_sample: int
    recall_is_live: bool
    recall_kind: str
    segments: int
    #: Rows that no index covers, and that are therefore searched exactly.
    unindexed_rows: int
    #: The size of its files.
    bytes: int
    #: Why background work last failed, until it succeeds again.
    background_error: str | None
    #: Whether it was created with ``fields=``, and so refuses any other field.
    fields_declared: bool

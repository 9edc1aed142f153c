"""A LangChain vector store. It needs the extra ``langchain``."""

import functools
import operator
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

import numpy as np
from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings
from langchain_core.vectorstores import VectorStore
from langchain_core.vectorstores.utils import maximal_marginal_relevance

from nearkin.client import Client
from nearkin.core.expressions import Filter, col
from nearkin.core.limits import quoted
from nearkin.errors import InvalidArgument, NotFound
from nearkin.results import Hits

Where = Filter | Mapping[str, Any] | None

_OPERATORS: dict[str, Callable[[Any, Any], Filter]] = {
    "$eq": operator.eq,
    "$ne": operator.ne,
    "$lt": operator.lt,
    "$lte": operator.le,
    "$gt": operator.gt,
    "$gte": operator.ge,
    "$in": lambda path, values: path.isin(values),
    "$nin": lambda path, values: ~path.isin(values),
}
#: From a distance to a relevance, which for embeddings of length 1 is their cosine.
_RELEVANCE: dict[str, Callable[[float], float]] = {
    "cosine": lambda distance: 1 - distance,
    "l2": lambda distance: 1 - distance**2 / 2,
    "dot": operator.neg,
}


class NearkinVectorStore(VectorStore):
    """Keeps documents in a collection, as the fields ``text`` and ``metadata``.

    A search takes ``filter=``: a dict such as ``{"year": {"$gte": 2020}}``, or one of ours such
    as ``col("metadata")["year"] >= 2020``. Its other keywords go to ``Collection.search``.

    Args:
        embedding: Turns texts into vectors.
        client: From ``nearkin.Client(...)`` or ``nearkin.open(...)``.
        collection: Its name. The first documents create it, since they tell its ``dim``.
        settings: For ``create_collection``. The metric is ``"cosine"`` by default.
    """

    def __init__(
        self, embedding: Embeddings, client: Client, collection: str = "langchain", **settings: Any
    ) -> None:
        self._embedding, self._client, self._settings = embedding, client, settings
        self.collection = client.collection(collection)

    @classmethod
    def from_texts(
        cls,
        texts: list[str],
        embedding: Embeddings,
        metadatas: list[dict[str, Any]] | None = None,
        *,
        ids: list[str] | None = None,
        **kwargs: Any,
    ) -> Self:
        """A store with these documents. The keywords are the class's, so ``client=`` is needed."""
        store = cls(embedding, **kwargs)
        store.add_texts(texts, metadatas, ids=ids)
        return store

    @property
    def embeddings(self) -> Embeddings:
        """What turns this store's texts into vectors."""
        return self._embedding

    def add_texts(
        self,
        texts: Iterable[str],
        metadatas: list[dict[str, Any]] | None = None,
        *,
        ids: list[str] | None = None,
        **kwargs: Any,
    ) -> list[str]:
        """Write documents, in place of any that have their ids. One without an id gets a UUID."""
        if not (texts := list(texts)):
            return []
        ids = [id or str(uuid.uuid4()) for id in ids or [""] * len(texts)]
        vectors = self._embedding.embed_documents(texts)
        cells = {"text": texts, "metadata": metadatas or [{}] * len(texts)}
        try:
            self.collection.upsert(ids, vectors, metadata=cells)
        except NotFound:
            self._client.create_collection(
                self.collection.name,
                len(vectors[0]),
                fields={"text": "string", "metadata": "json"},
                exist_ok=True,
                **{"metric": "cosine", **self._settings},
            )
            self.collection.upsert(ids, vectors, metadata=cells)
        return ids

    def delete(self, ids: list[str] | None = None, **kwargs: Any) -> bool:
        """Remove the documents that have these ids and match ``filter=``. One is required."""
        with suppress(NotFound):
            self.collection.delete(ids, where=_as_filter(kwargs.pop("filter", None)))
        return True

    def get_by_ids(self, ids: Sequence[str], /) -> list[Document]:
        """The documents in the order asked for, without those that are unknown."""
        try:
            rows = self.collection.get(ids, missing="skip", vectors=False)
        except NotFound:
            return []
        return list(map(_document, rows.ids, rows.metadata["text"], rows.metadata["metadata"]))

    def similarity_search(self, query: str, k: int = 4, **kwargs: Any) -> list[Document]:
        """The k documents nearest to a text, nearest first."""
        return self.similarity_search_by_vector(self._embedding.embed_query(query), k, **kwargs)

    def similarity_search_by_vector(
        self, embedding: list[float], k: int = 4, **kwargs: Any
    ) -> list[Document]:
        """The k documents nearest to a vector, nearest first."""
        return [document for document, _ in _scored(self._search(embedding, k, **kwargs))]

    def similarity_search_with_score(
        self, query: str, k: int = 4, **kwargs: Any
    ) -> list[tuple[Document, float]]:
        """Each document with its distance, so the least is the best."""
        return _scored(self._search(self._embedding.embed_query(query), k, **kwargs))

    def max_marginal_relevance_search(
        self, query: str, k: int = 4, fetch_k: int = 20, lambda_mult: float = 0.5, **kwargs: Any
    ) -> list[Document]:
        """k varied documents among the ``fetch_k`` nearest. A lower ``lambda_mult`` varies more."""
        vector = self._embedding.embed_query(query)
        return self.max_marginal_relevance_search_by_vector(
            vector, k, fetch_k, lambda_mult, **kwargs
        )

    def max_marginal_relevance_search_by_vector(
        self,
        embedding: list[float],
        k: int = 4,
        fetch_k: int = 20,
        lambda_mult: float = 0.5,
        **kwargs: Any,
    ) -> list[Document]:
        """As ``max_marginal_relevance_search``, for a vector."""
        hits = self._search(embedding, max(k, fetch_k), vectors=True, **kwargs)
        if hits is None:
            return []
        picks = maximal_marginal_relevance(
            np.array(embedding), list(hits.vectors[0]), lambda_mult, k
        )
        scored = _scored(hits)
        return [scored[pick][0] for pick in picks]

    def _select_relevance_score_fn(self) -> Callable[[float], float]:
        try:
            metric = self.collection.info().metric
        except NotFound:
            metric = "cosine"  # There is nothing to score.
        if metric not in _RELEVANCE:
            raise InvalidArgument(f'distances under "{metric}" have no relevance from 0 to 1')
        return lambda distance: min(max(_RELEVANCE[metric](distance), 0.0), 1.0)

    def _search(
        self, vector: list[float], k: int, filter: Where = None, **options: Any
    ) -> Hits | None:
        """None until the first documents are written."""
        try:
            return self.collection.search(
                vector, k, where=_as_filter(filter), fields=["text", "metadata"], **options
            )
        except NotFound:
            return None


def _document(id: str, text: str, metadata: dict[str, Any] | None) -> Document:
    return Document(id=id, page_content=text, metadata=metadata or {})


def _scored(hits: Hits | None) -> list[tuple[Document, float]]:
    return [
        (_document(str(row.id), row.metadata["text"], row.metadata["metadata"]), row.distance)
        for row in (() if hits is None else hits[0])
    ]


def _as_filter(where: Where) -> Filter | None:
    """An empty dict is no filter, so that a delete cannot take it for every document."""
    if not isinstance(where, Mapping):
        return where
    return _from_dict(where) if where else None


def _from_dict(where: object) -> Filter:
    if not isinstance(where, Mapping) or not where:
        raise InvalidArgument(f"a part of a filter must be a dict with keys, not {quoted(where)}")
    parts = []
    for key, value in where.items():
        if key in ("$and", "$or"):
            if not isinstance(value, list | tuple) or not value:
                raise InvalidArgument(f"{key} needs a list of filters, not {quoted(value)}")
            join = operator.and_ if key == "$and" else operator.or_
            parts.append(functools.reduce(join, map(_from_dict, value)))
        elif key == "$not":
            parts.append(~_from_dict(value))
        else:
            parts += _tests(key, value if isinstance(value, Mapping) else {"$eq": value})
    return functools.reduce(operator.and_, parts)


def _tests(key: str, bounds: Mapping[str, Any]) -> list[Filter]:
    if not bounds or not bounds.keys() <= _OPERATORS.keys():
        raise InvalidArgument(
            f"the filter on {quoted(key)} is {quoted(bounds)}; use {', '.join(_OPERATORS)}"
        )
    return [_OPERATORS[name](col("metadata")[key], value) for name, value in bounds.items()]

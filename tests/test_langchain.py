"""LangChain's own tests of a vector store, and what they leave out."""

import numpy as np
import pytest
from langchain_core.embeddings import Embeddings
from langchain_tests.integration_tests import VectorStoreIntegrationTests

import nearkin
from nearkin.langchain import NearkinVectorStore


class TestStandard(VectorStoreIntegrationTests):
    @pytest.fixture
    def vectorstore(self, server):
        with nearkin.Client(server.url) as db:
            yield NearkinVectorStore(self.get_embeddings(), db)
            if "langchain" in db.list_collections():
                db.drop_collection("langchain")


class Angles(Embeddings):
    """A text is a number of degrees."""

    def embed_query(self, text):
        return [np.cos(np.radians(float(text))), np.sin(np.radians(float(text)))]

    def embed_documents(self, texts):
        return list(map(self.embed_query, texts))


def texts(documents):
    return [document.page_content for document in documents]


@pytest.fixture(params=["cosine", "l2", "dot"])
def store(local, request):
    metadatas = [{"year": 2020, "by": "a"}, {"year": 2021, "by": "b"}, {"year": 2022.5}, {}]
    return NearkinVectorStore.from_texts(
        ["10", "11", "-40", "120"], Angles(), metadatas, client=local, metric=request.param
    )


def test_filters(store):
    for where, expected in [
        ({}, ["10", "11", "-40", "120"]),
        ({"by": "b"}, ["11"]),
        ({"year": {"$gt": 2020, "$lte": 2023}}, ["11", "-40"]),
        ({"$or": [{"by": {"$in": ["a"]}}, {"year": 2022.5}]}, ["10", "-40"]),
        ({"$not": {"by": "a"}, "year": {"$nin": [2020]}}, ["11"]),
        (nearkin.col("metadata")["by"].is_null(), ["-40", "120"]),
    ]:
        assert texts(store.similarity_search("0", filter=where)) == expected
    for where in {"by": {"$like": "a"}}, {"$or": []}, {"by": {}}:
        with pytest.raises(nearkin.InvalidArgument):
            store.similarity_search("0", filter=where)
    with pytest.raises(nearkin.InvalidArgument, match="needs ids or a filter"):
        store.delete(filter={})
    store.delete(filter={"year": {"$lt": 2022}})
    assert texts(store.similarity_search("0")) == ["-40", "120"]


def test_relevance_is_the_cosine_and_mmr_skips_a_near_copy(store):
    _, scores = zip(*store.similarity_search_with_relevance_scores("0"), strict=True)
    assert scores == pytest.approx([*np.cos(np.radians([10, 11, 40])), 0], abs=1e-6)
    assert texts(store.max_marginal_relevance_search("0", k=2)) == ["10", "-40"]
    assert texts(store.max_marginal_relevance_search("0", k=2, fetch_k=2)) == ["10", "11"]

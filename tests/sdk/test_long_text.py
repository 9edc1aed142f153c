"""Long text comes back whole from searches and from pages, also after small changes."""

import numpy as np

from nearkin import col


def test_long_text_is_searched_scanned_and_got(create):
    ids, shop = np.arange(400), create(1)
    texts = np.array([f"{id:03}" + "文" * 5000 for id in ids], object)
    shop.upsert(ids, ids[:, None], metadata={"text": texts, "n": ids})
    shop.optimize()
    texts[[3, 300]] = "short", None
    shop.update([3, 300], metadata={"text": texts[[3, 300]]})

    hits = shop.search([[-1], [400]], 200, fields=["text", "n"])
    assert hits.ids.tolist() == hits.metadata["n"].tolist() == [[*ids[:200]], [*ids[:199:-1]]]
    assert hits.metadata["text"].tolist() == texts[hits.ids].tolist()
    assert not shop.search([[0], [1]], 200, where=col("n") < 0, fields=["text"]).ids.size
    pages = list(shop.scan())
    assert len(pages) == 2
    assert np.concatenate([page.metadata["text"] for page in pages]).tolist() == texts.tolist()
    assert shop.get(ids[::-1]).metadata["text"].tolist() == texts[::-1].tolist()
    assert shop.count(where=col("text") == "short") == 1

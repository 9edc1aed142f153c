"""Recommend wines by their chemistry, then swap in another model.

The data is UCI's wine set (M. Forina and others), which scikit-learn ships.
"""

from sklearn.datasets import load_wine
from sklearn.decomposition import PCA
from sklearn.preprocessing import scale

import nearkin
from nearkin import col

wines = load_wine()
cultivars, alcohol = wines.target_names[wines.target], wines.data[:, 0]
liked, disliked, tasted = [0, 73], [170], [20, 56]

with nearkin.open() as db:
    for components in (3, 8):
        name, vectors = f"wines-{components}", PCA(components).fit_transform(scale(wines.data))
        db.create_collection(name, dim=components).upsert(
            range(len(vectors)), vectors, metadata={"cultivar": cultivars, "alcohol": alcohol}
        )
        db.set_aliases({"wines": name})

        [page] = db.collection("wines").recommend(
            liked,
            disliked,
            k=4,
            where=col("alcohol") < 13.5,
            exclude=tasted,
            group_by="cultivar",
            per_group=2,
            fields=["cultivar", "alcohol"],
        )
        print(f"With {components} components:")
        for wine in page:
            print(f"  wine {wine.id} at {wine.distance:.2f}: {wine.metadata}")

"""Keep training models of the wines, and swap each in while `app.py` serves.

    python train.py DIRECTORY [SECONDS_BETWEEN_MODELS]

The data is UCI's wine set (M. Forina and others), which scikit-learn ships.
"""

import itertools
import sys
import time

from sklearn.datasets import load_wine
from sklearn.decomposition import PCA
from sklearn.preprocessing import scale

import nearkin

wines = load_wine()
pause = float(sys.argv[2]) if sys.argv[2:] else 10

with nearkin.open(sys.argv[1]) as db:
    for components in itertools.cycle(range(2, 13)):
        name, vectors = f"wines-{time.time_ns()}", PCA(components).fit_transform(scale(wines.data))
        metadata = {"cultivar": wines.target_names[wines.target], "model": [name] * len(vectors)}
        db.create_collection(name, dim=components).add(vectors, metadata=metadata)
        db.set_aliases({"wines": name})
        # A call that began on an older model ends on it, so it can be dropped at once.
        for older in set(db.list_collections()) - {name}:
            db.drop_collection(older)
        print(name, flush=True)
        time.sleep(pause)

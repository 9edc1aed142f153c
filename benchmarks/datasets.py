"""Benchmark data: real sets built from Debian packages, and generated shapes.

Built sets are cached under ``$XDG_CACHE_HOME/nearkin`` (``~/.cache/nearkin``).
"""

import gzip
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "nearkin"
HELD_OUT = 2000


@dataclass
class Dataset:
    name: str
    metric: str
    rows: np.ndarray
    queries: np.ndarray
    labels: np.ndarray
    query_labels: np.ndarray


def installed(path, packages):
    if not Path(path).exists():
        sys.exit(f"{path} is missing: apt-get install {packages}")
    return Path(path)


def hold_out(vectors, labels=None):
    order = np.random.default_rng(0).permutation(len(vectors))
    labels = order % 10 if labels is None else np.asarray(labels)[order]
    vectors = np.asarray(vectors, np.float32)[order]
    return vectors[HELD_OUT:], vectors[:HELD_OUT], labels[HELD_OUT:], labels[:HELD_OUT]


def fashion():
    """Fashion-MNIST, by Zalando Research: the standard train and test split."""
    folder = installed("/usr/share/datasets/fashion-mnist", "dataset-fashion-mnist")

    def read(name, header):
        return np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header)

    parts = ("train", "t10k")
    images = [read(f"{part}-images-idx3-ubyte.gz", 16).reshape(-1, 784) for part in parts]
    labels = [read(f"{part}-labels-idx1-ubyte.gz", 8) for part in parts]
    return *(x.astype(np.float32) for x in images), *(y.astype(np.int64) for y in labels)


def wordnet():
    """Princeton WordNet's glosses, embedded, and labelled by their lexicographer file."""
    folder = installed("/usr/share/wordnet", "wordnet-base")
    glosses, labels = [], []
    for part in ("noun", "verb", "adj", "adv"):
        for line in (folder / f"data.{part}").read_text().splitlines():
            if not line.startswith(" "):  # the licence header is indented
                labels.append(int(line.split()[1]))
                glosses.append(line.split("|", 1)[1].split(";")[0].strip())
    return hold_out(embed(glosses), labels)


def embed(texts, model="Xenova/all-MiniLM-L6-v2"):
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    onnxruntime.disable_telemetry_events()
    tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))
    session = onnxruntime.InferenceSession(hf_hub_download(model, "onnx/model.onnx"))
    tokenizer.padding = None
    encode = tokenizer.compile().encode
    tokens = [np.ravel(encode(text).ids) for text in texts]
    lengths = np.array([len(ids) for ids in tokens])
    vectors = np.empty((len(texts), 384), np.float32)
    for length in np.unique(lengths):  # texts of one length need no padding
        same = np.flatnonzero(lengths == length)
        for batch in np.array_split(same, -(-len(same) // 128)):
            ids = np.stack([tokens[row] for row in batch]).astype(np.int64)
            feed = {
                "input_ids": ids,
                "attention_mask": np.ones_like(ids),
                "token_type_ids": np.zeros_like(ids),
            }
            vectors[batch] = session.run(None, feed)[0].mean(axis=1)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def sift(limit=800_000):
    """SIFT descriptors of the pictures in Debian's wallpaper packages."""
    import cv2

    packages = "plasma-workspace-wallpapers mate-backgrounds lomiri-wallpapers-16.04"
    folders = [installed(f"/usr/share/{name}", packages) for name in ("wallpapers", "backgrounds")]
    files = {path.resolve() for folder in folders for path in folder.rglob("*.[jp][pn]g")}
    extractor = cv2.SIFT_create(nfeatures=40_000, contrastThreshold=0.01)
    found = []
    for path in sorted(files):
        picture = cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)
        shrink = min(1.0, 2560 / max(picture.shape))
        picture = cv2.resize(picture, None, fx=shrink, fy=shrink, interpolation=cv2.INTER_AREA)
        descriptors = extractor.detectAndCompute(picture, None)[1]
        if descriptors is not None:
            found.append(descriptors)
        if sum(map(len, found)) >= limit:
            break
    return hold_out(np.concatenate(found)[:limit])


def sayings():
    """Entries of Debian's fortune files, embedded as wordnet's glosses are."""
    folder = installed("/usr/share/games/fortunes", "fortunes")
    files = (folder / name for name in ("computers", "people", "science", "work"))
    texts = [text for file in files for text in file.read_text(errors="replace").split("\n%\n")]
    order = np.random.default_rng(0).permutation(len(texts))[:HELD_OUT]
    return embed([texts[number][:200] for number in order])


def sift_of_text():
    """SIFT descriptors of printed digits and letters, which no wallpaper resembles."""
    import cv2

    rng, page = np.random.default_rng(0), np.full((1200, 1600), 255, np.uint8)
    for line in range(1, 24):
        text = "".join(map(chr, rng.integers(48, 123, 60)))
        cv2.putText(page, text, (10, 50 * line), line % 8, 1.2, 0, 2)
    return rng.permutation(cv2.SIFT_create().detectAndCompute(page, None)[1])[:HELD_OUT]


def clustered(rows, dim, rank, clusters=200, seed=None):
    """Clusters near a subspace of ``rank`` dimensions, as learned embeddings tend to be."""
    rng = np.random.default_rng(seed or dim)
    labels = rng.integers(clusters, size=rows)
    latent = rng.normal(size=(clusters, rank))[labels] + 0.7 * rng.normal(size=(rows, rank))
    basis = rng.normal(size=(rank, dim)) / np.sqrt(np.arange(1, rank + 1))[:, None]
    noise = 0.1 * rng.standard_normal((rows, dim), np.float32)
    return latent.astype(np.float32) @ basis.astype(np.float32) + noise, labels


def factors():
    """Matrix factors whose norms differ 100-fold."""
    vectors, labels = clustered(202_000, 64, 32)
    norms = 10 ** np.random.default_rng(1).uniform(-1, 1, size=(len(vectors), 1))
    return hold_out(vectors * norms, labels)


def duplicates():
    """Half of the rows are copies of a hundred others."""
    vectors, labels = clustered(102_000, 96, 24)
    source = np.arange(len(vectors))
    source[1::2] = 2 * np.random.default_rng(2).integers(100, size=len(source) // 2)
    return hold_out(vectors[source], labels[source])


BUILDERS = {
    "fashion": (fashion, "l2"),
    "wordnet": (wordnet, "cosine"),
    "sift": (sift, "l2"),
    "factors": (factors, "dot"),
    "duplicates": (duplicates, "l2"),
    "points": (lambda: hold_out(*clustered(302_000, 3, 3)), "l2"),
    "wide": (lambda: hold_out(*clustered(52_000, 1536, 96)), "cosine"),
}

#: For some of those: queries of the same dimension from other data.
OTHER_DATA = {
    "wordnet": sayings,
    "sift": sift_of_text,
    "factors": lambda: clustered(HELD_OUT, 64, 32, seed=1)[0],
}


def load(name):
    build, metric = BUILDERS[name]
    path = CACHE / f"{name}.npz"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".draft.npz")
        np.savez(draft, *build())
        draft.rename(path)
    with np.load(path) as arrays:
        return Dataset(name, metric, *arrays.values())

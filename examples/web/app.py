"""A web app whose workers each search a data directory in their own process.

    python train.py ./wines &
    WINES=./wines gunicorn --workers 4 --preload app:application
    curl 'localhost:8000/?liked=0&liked=73'

It is plain WSGI. With Flask or Django, open the directory in the same way, once for the module.
"""

import json
import os
from urllib.parse import parse_qs

import nearkin

# With --preload this runs before gunicorn forks, and otherwise in each worker. Both are safe.
db = nearkin.open(os.environ["WINES"], read_only=True)
wines = db.collection("wines")  # An alias, which is resolved anew for every call.


def recommend(liked: list[int]) -> dict[str, object]:
    [page] = wines.recommend(liked, k=4, fields=["cultivar", "model"])
    return {"worker": os.getpid(), "wines": [{"id": wine.id, **wine.metadata} for wine in page]}


def application(environment, respond):
    try:
        liked = [int(id) for id in parse_qs(environment["QUERY_STRING"]).get("liked", [])]
        status, body = "200 OK", recommend(liked)
    except (ValueError, nearkin.NotFound) as error:
        status, body = "400 Bad Request", {"error": str(error)}
    respond(status, [("Content-Type", "application/json")])
    return [json.dumps(body).encode()]

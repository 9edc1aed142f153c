import uuid

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import nearkin
from nearkin_server.cli.launch import ServerProcess
from tests.support import Awaiting

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with ServerProcess(tmp_path_factory.mktemp("server")) as process:
        yield process


@pytest.fixture(scope="session")
def native_server(tmp_path_factory):
    with ServerProcess(tmp_path_factory.mktemp("native"), "--native") as process:
        yield process


@pytest.fixture(params=["server", "native_server"])
def any_server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session", params=["sync", "async", "in-process", "native"])
def db(request):
    """The one suite runs through every client."""
    if request.param == "in-process":
        client = nearkin.open()
    elif request.param == "async":
        client = Awaiting.connect(request.getfixturevalue("server").address)
    else:
        name = "native_server" if request.param == "native" else "server"
        client = nearkin.Client(request.getfixturevalue(name).address)
    yield client
    client.close()


@pytest.fixture
def local():
    with nearkin.open() as client:
        yield client


def collections_on(db):
    """A function that creates collections, which are dropped afterwards."""
    names = []

    def create(dim=2, **settings):
        names.append(uuid.uuid4().hex)
        return db.create_collection(names[-1], dim, **settings)

    yield create
    for name in set(names) & set(db.list_collections()):
        db.drop_collection(name)


@pytest.fixture
def create(db):
    yield from collections_on(db)


@pytest.fixture
def remote(any_server):
    with nearkin.Client(any_server.address) as client:
        yield from collections_on(client)

import uuid
from contextlib import closing

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import nearkin
from nearkin_server.cli.launch import ServerProcess
from nearkin_server.index.searcher import Searcher
from nearkin_server.storage.sqlite import Sqlite
from tests.cluster import rig
from tests.support import Awaiting
from tests.workers.connections import in_rotation

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def server(tmp_path_factory, pytestconfig):
    flags = "--http-port", "0", "--workers", str(pytestconfig.option.workers)
    with ServerProcess(tmp_path_factory.mktemp("server"), *flags) as process:
        yield process


@pytest.fixture(scope="session")
def native_server(tmp_path_factory, pytestconfig):
    flags = "--native", "--workers", str(pytestconfig.option.workers)
    with ServerProcess(tmp_path_factory.mktemp("native"), *flags) as process:
        yield process


@pytest.fixture(params=["server", "native_server"])
def any_server(request):
    return request.getfixturevalue(request.param)


def pytest_addoption(parser):
    parser.addoption(
        "--cluster", action="store_true", help="Use a cluster; see `make test-cluster`."
    )
    parser.addoption(
        "--workers", type=int, default=1, help="For the shared servers, or each node of a cluster."
    )


def pytest_generate_tests(metafunc):
    clustered = metafunc.config.option.cluster
    clients = ["sync", "http", "async-http", "in-process"]
    # These two differ from the others only in how bytes travel, which these files try in every way.
    if metafunc.definition.path.stem in ("test_rows", "test_search"):
        clients += ["async", "native"]
    for fixture, one_node, cluster in [
        ("db", clients, ["cluster"]),
        ("database", ["sqlite"], ["postgres"]),
    ]:
        if fixture in metafunc.fixturenames:
            metafunc.parametrize(fixture, cluster if clustered else one_node, indirect=True)


def pytest_collection_modifyitems(config, items):
    if config.option.cluster:
        items[:] = [item for item in items if {"db", "database", "postgres"} & {*item.fixturenames}]


@pytest.fixture(scope="session")
def postgres():
    with closing(rig.PostgresServer()) as server:
        yield server


@pytest.fixture(scope="session")
def cluster(postgres, tmp_path_factory, pytestconfig):
    with rig.running(postgres, tmp_path_factory.mktemp("store"), hosts=4) as running:
        running.up(3, "--http-port", 0, "--workers", pytestconfig.option.workers)
        yield running


@pytest.fixture
def database(request, tmp_path):
    if request.param == "sqlite":
        opened = Sqlite(tmp_path / "test.sqlite", create=True)
    else:
        from nearkin_server.cluster.postgres import Postgres

        opened = Postgres(request.getfixturevalue("postgres").new_database())
    with closing(opened):
        yield opened


@pytest.fixture(scope="session")
def db(request):
    """The one suite runs through every client."""
    if request.param == "in-process":
        client = nearkin.open()
    elif request.param == "cluster":
        client = rig.Sharded(request.getfixturevalue("cluster").client())
    elif request.param == "async":
        client = Awaiting.connect(request.getfixturevalue("server").address)
    elif request.param == "http":
        server = request.getfixturevalue("server")
        client = in_rotation(server, server.url)
    elif request.param == "async-http":
        client = Awaiting.connect(request.getfixturevalue("server").url)
    else:
        server = request.getfixturevalue("native_server" if request.param == "native" else "server")
        client = in_rotation(server, server.address)
    yield client
    client.close()


@pytest.fixture
def local():
    with nearkin.open() as client:
        yield client


@pytest.fixture
def index_pays(monkeypatch):
    """Make searches in this process use an index wherever one can meet the target.

    An index is timed when it is built. On a test's few rows it costs about as much as exact search,
    so the choice between them would depend on how busy the machine is.
    """
    monkeypatch.setattr(Searcher, "_pays", lambda *_: True)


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

"""Starting, listing and stopping the nodes on a Ray cluster."""

import logging
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from nearkin.errors import FailedPrecondition, NearkinError, Unavailable
from nearkin_server import allocators
from nearkin_server.cluster import members
from nearkin_server.cluster.node import Node, Plan
from nearkin_server.cluster.postgres import Postgres

_NAME = "nearkin"
_PLACEMENT_SECONDS = 30


@contextmanager
def _connected(address: str) -> Iterator[None]:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        ray.init(address, namespace=_NAME, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError) as error:
        raise Unavailable(f"Ray cannot be reached at {address}: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


def _actors() -> list[Any]:
    names: list[Any] = ray.util.list_named_actors()
    return [ray.get_actor(name) for name in names if name.startswith("node-")]


def up(address: str, plan: Plan, cpus: float) -> list[str]:
    """Start one node on each of as many hosts, and return their addresses once all serve."""
    plan.listener.check()
    plan.access()
    with _connected(address), closing(Postgres(plan.dsn)) as database:
        if _actors():
            raise FailedPrecondition("nearkin is up on this Ray cluster; take it down first")
        members.prepare(database, plan.store)
        _stop_all()
        bundles = [{"CPU": cpus}] * plan.nodes
        group = ray.util.placement_group(bundles, "STRICT_SPREAD", _NAME, lifetime="detached")
        try:
            if not group.wait(_PLACEMENT_SECONDS):
                raise FailedPrecondition(
                    f"Ray has no {plan.nodes} hosts with {cpus:g} free CPUs each"
                )
            actors = [_start(number, plan, cpus, group) for number in range(plan.nodes)]
            addresses: list[str] = ray.get([actor.address.remote() for actor in actors])
        except BaseException as error:
            _stop_all()
            if isinstance(cause := getattr(error, "cause", None), NearkinError):
                raise cause from None
            raise
    return addresses


def _start(number: int, plan: Plan, cpus: float, group: Any) -> Any:
    actor: Any = ray.remote(Node)
    return actor.options(
        name=f"node-{number}",
        lifetime="detached",
        max_restarts=-1,
        max_concurrency=2,
        num_cpus=cpus,
        # Ray's workers otherwise lower themselves to nice 15, and only root could undo that.
        runtime_env={"env_vars": {"RAY_worker_niceness": "0", **allocators.ENVIRONMENT}},
        scheduling_strategy=PlacementGroupSchedulingStrategy(group, number),
    ).remote(number, plan)


def status(dsn: str) -> list[members.Member]:
    with closing(Postgres(dsn)) as database:
        if not database.query("SELECT to_regclass('nodes')")[0][0]:
            raise FailedPrecondition("no cluster has used this database")
        return members.read_members(database)


def down(address: str) -> int:
    """Drain and stop the nodes, and return their number. No data is removed."""
    with _connected(address):
        return _stop_all()


def _stop_all() -> int:
    actors = _actors()
    if actors:
        ray.wait([actor.stop.remote() for actor in actors], num_returns=len(actors), timeout=30)
    for actor in actors:
        ray.kill(actor)
    with suppress(ValueError):  # there is none
        ray.util.remove_placement_group(ray.util.get_placement_group(_NAME))
    return len(actors)

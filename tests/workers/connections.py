"""Clients that are known to reach each process of a server."""

import itertools

import psutil

import nearkin


def processes_of(server):
    """The writer, and then its workers."""
    writer = psutil.Process(server.process.pid)
    workers = []
    for child in writer.children():
        try:
            if "nearkin_server.transport.processes.worker" in child.cmdline():
                workers.append(child)
        except psutil.NoSuchProcess:
            continue
    return [writer, *workers]


def _callers(process):
    sockets = process.net_connections("tcp")
    return {own.raddr.port for own in sockets if own.status == psutil.CONN_ESTABLISHED}


def client_of_each(server, address, **options):
    """By process id. The kernel picks the process for a connection, so this makes many."""
    processes, clients = processes_of(server), {}
    for _ in range(500):
        before = [_callers(process) for process in processes]
        client = nearkin.Client(address, **options)
        client.list_collections()
        [pid] = [own.pid for own, old in zip(processes, before, strict=True) if _callers(own) - old]
        if clients.setdefault(pid, client) is not client:
            client.close()
        if len(clients) == len(processes):
            return {process.pid: clients[process.pid] for process in processes}
    raise AssertionError("some worker takes no connection")


class _Rotation:
    """A transport that gives each call to the next of several."""

    def __init__(self, transports):
        self._transports, self._turns = transports, itertools.cycle(transports)

    def __getattr__(self, name):
        return getattr(next(self._turns), name)

    def call(self, rpc):
        return next(self._turns).call(rpc)

    def close(self):
        for transport in self._transports:
            transport.close()


def in_rotation(server, address):
    """A client whose calls go to each process in turn."""
    client = nearkin.Client(address)
    if len(processes_of(server)) > 1:
        clients = client_of_each(server, address).values()
        client._transport = _Rotation([own._transport for own in clients])
    return client

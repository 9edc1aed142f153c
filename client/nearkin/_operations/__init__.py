"""Every call of the SDK, written once and without I/O.

An operation is a generator that yields each RPC it needs and is sent the response. The blocking
and the asyncio client only drive these.
"""

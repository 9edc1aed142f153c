"""How an approximate index earns its trust.

`calibration` measures a new index on queries like those it will meet. `plans` derives from that a
first search and a ladder of second searches. `difficulty` sorts queries into cells by how their
first search went, `policy` gives each cell a level of the ladder, and `router` keeps the evidence
of one kind of query up to date. `choice` and `autotune` decide which indexes a segment gets.
"""

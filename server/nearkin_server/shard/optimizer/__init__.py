"""Background work on a shard: what to do next, when, and the jobs that do it."""

"""Shards and replicas: Ray keeps nodes running, and PostgreSQL orders their writes."""

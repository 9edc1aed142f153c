"""Filters and boosts: checking them against a schema, and evaluating them on a segment's rows."""

from nearkin_server.segment.filters.compiler import compile_filter
from nearkin_server.segment.filters.conditions import Condition

__all__ = ["Condition", "compile_filter"]

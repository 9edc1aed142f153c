"""A server of several processes on the same ports.

The first is the writer: it holds the directory, does the background work, and starts the others
(`pool`). Each of those (`worker`) answers reads from an engine that follows the writer's, and
passes every other call over its `link` (`forwarding`). The `board` makes limits hold for all.
"""

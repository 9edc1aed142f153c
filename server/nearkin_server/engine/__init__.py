"""Collections: snapshots, filters, query plans, writes and background work."""

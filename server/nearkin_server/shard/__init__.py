"""The rows that one process holds of a collection: snapshots, and the log that advances them."""

"""What every transport shares: the method table, access, batching, and where each call runs."""

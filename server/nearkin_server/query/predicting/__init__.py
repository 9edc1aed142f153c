"""Votes, and what judges or improves them: evaluation, audits and learning a space."""

"""How RPCs reach a server: from threads, or from an event loop."""

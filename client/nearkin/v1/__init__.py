"""Code generated from ``protos/nearkin/v1`` by ``make protos``."""

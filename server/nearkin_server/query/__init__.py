"""Search, recommend, classify, evaluate and audit, written once against the `Reader` protocol."""

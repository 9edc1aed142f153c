"""One handler for each RPC. They turn protobuf into typed requests, and results back."""

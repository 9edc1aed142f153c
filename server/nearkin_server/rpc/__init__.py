"""The gRPC adapter: the only part of the server that knows protobuf."""

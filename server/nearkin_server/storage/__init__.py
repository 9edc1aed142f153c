"""What is kept on disk: the catalogue, the write log, manifests and segment files."""

"""How calls arrive: bytes in, bytes out."""

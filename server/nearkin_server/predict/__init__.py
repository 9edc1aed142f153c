"""From neighbours to predictions: arrays in, arrays out."""

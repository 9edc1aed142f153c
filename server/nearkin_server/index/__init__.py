"""Finding nearest rows: arrays in, arrays out.

An index only proposes rows. Their distances always come from the stored vectors.
"""

"""Finding nearest rows: arrays in, arrays out.

An index only proposes rows. Their distances always come from the stored vectors.
"""

import nearkin_server.faiss_loader  # noqa: F401 - it must run before any module here imports Faiss

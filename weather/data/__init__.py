"""Images on disk: layouts, decoding, the cache, similarity, splits and the demo. Nothing here loads torch."""

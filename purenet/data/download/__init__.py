"""Getting sets through tfds, in processes of their own, and the cache of their arrays."""

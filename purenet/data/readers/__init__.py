"""From files, folders and archives to a `RawSplit` for each split. Start at `_sources`."""

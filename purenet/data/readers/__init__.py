"""From files, folders and zips to a `Part` for each split. Start at `_sources`."""

"""Images: from files, folders and zips to pixels."""

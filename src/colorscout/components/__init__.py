"""A user's code: how it is named, identified, loaded, isolated and observed."""

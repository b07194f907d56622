"""Files, folders and the user's own objects, as arrays and typed frames."""

"""One module for each sample, which defines its `CASE`."""

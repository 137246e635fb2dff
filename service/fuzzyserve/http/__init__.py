"""The HTTP layer. Its routes delegate to `serving`, `updates` and `admin`."""

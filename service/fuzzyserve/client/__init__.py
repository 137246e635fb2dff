"""The Python client, which `fuzzyserve` exports. Importing it does not load the server."""

"""Serves packs: alias polling, the pyfunc model and the HTTP server."""

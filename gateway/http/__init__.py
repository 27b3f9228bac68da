"""The HTTP server: listeners, the route table, request bodies and the client's sink.

This is the only package that imports `aiohttp.web`. It knows nothing of what the routes do.
"""

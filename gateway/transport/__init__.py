"""The HTTP/1.1 client that reaches providers. It knows nothing of dialects, credentials or the config."""

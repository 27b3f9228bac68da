"""The way to a provider: routing, pricing, the connection pool and the model terminal."""

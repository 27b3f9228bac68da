"""Where calls can go: providers and their accounts, a model's targets, circuit breakers and prices.

Nothing here sends a request. That is the job of `gateway.proxy`.
"""

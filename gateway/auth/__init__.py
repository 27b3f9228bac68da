"""Who is calling, and what they may use.

An `Authenticator` turns a request's headers into an `Identity`. `Permissions` says what that identity
may use, and `CachedAuth` remembers both for a connection. No secret leaves this package but to be removed
from what goes upstream.
"""

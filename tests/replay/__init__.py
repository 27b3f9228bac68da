"""Plays recorded exchanges through a gateway on loopback: `make replay FILE=exchanges.jsonl.xz`.

The file is JSON Lines, plain or compressed with xz. Each line is one exchange with a provider:

    id            Any name. A failure is reported under it.
    host          The provider's host, such as api.openai.com. Nothing is ever sent there.
    dialect       chat, responses, messages or embeddings.
    request       The request's JSON body, as a string.
    beta          The request's anthropic-beta header, or null. It may be left out.
    status        The reply's HTTP status.
    content_type  The reply's content type.
    body          The reply's body, as a string: JSON, or a stream's events.

Each exchange is passed through and metered. Its request is translated for models of the other dialects, and
held to their providers' rules. Its reply is translated for the other dialects' official SDKs, whole and
streamed. The exit status is 1 if anything fails, and 2 if the file can't be read.
"""

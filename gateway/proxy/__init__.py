"""One model call's way to a provider and back.

`terminal` receives a `call` from the innermost layer. It makes an `attempt` itself if there is one plain
target, and otherwise has `dispatch` choose a target and an `adapter` translate for it. An attempt is an
`exchange` that is charged. The exchange has `signing` apply the credentials, sends the request, and passes a
stream to `relay`. After a failure, `failures` says whose fault it was, and `failover` goes round again.
"""

"""The queue of calls that wait for room under a limit.

- Teams are served by start-time fair queueing: each admission moves its team's tag on by the call's size
  over the team's share, and the lowest tag goes next. A team that was idle starts from the virtual time.
- With a shared store, the tags are the store's, so that shares hold over all replicas.
- Within a team, calls under the same limits form a line, and the lines take turns.
- A call that is refused blocks the counters that refused it for all who come after. That is why small
  calls can't starve a large one. It blocks only its narrowest, so that a team at its own limit doesn't
  hold up the org.
- A line that waits for a limit narrower than the org's is parked until that changes. So the work of
  choosing the next call doesn't grow with the number of such lines.

`queue` is what admission calls, `scheduler` chooses who asks the store next, and `lines` keeps who waits
where. `state` has the records that they share.
"""

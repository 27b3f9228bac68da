"""Lets a turn of a compacted session begin to read its log where the summary ends.

A checkpoint is at the start of the turn that has the first message which the summary doesn't cover. It
has all that matters of the log before that, so the model is shown just what a whole replay would give.
"""

import msgspec
from msgspec.structs import replace

from middleware.agents.history import facts_believed, memory_after
from middleware.transcript import Checkpoint, Transcript

_MAX_FORGOTTEN = 1_000


def save_checkpoint(transcript: Transcript) -> None:
    """Gives the log a checkpoint with its next write, if a summary has covered more turns since the last."""
    if transcript.log is None or transcript.compacted.start <= transcript.skipped:
        return
    first_needed = min(transcript.compacted.start, transcript.compacted_turn)
    turn = next(each for each in reversed(transcript.turns) if each.start <= first_needed)
    if turn.start <= transcript.skipped:
        return
    notes = [placed for placed in transcript.notes if placed.turn_start < turn.start]
    memory = memory_after(placed.note for placed in notes)
    believed = facts_believed(transcript, transcript.messages[: turn.start], notes)
    checkpoint = Checkpoint(
        turn=turn.id,
        messages=turn.start,
        memory=replace(memory, forgotten=memory.forgotten[-_MAX_FORGOTTEN:]),
        saved=tuple(fact_id for fact_id in believed if fact_id not in memory.facts),
    )
    transcript.log.set_checkpoint(turn.position, msgspec.json.encode(checkpoint))

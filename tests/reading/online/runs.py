"""Several ranks of one run, in one process."""

import json
from itertools import islice

from mixprep import OnlineReader


def rows_of(batch):
    return list(zip(batch["sources"].tolist(), batch["rows"].tolist(), strict=True))


def take(reader, steps):
    """The (source, row) pairs of the next steps, end to end."""
    return [row for batch in islice(reader, steps * reader.micro_batches) for row in rows_of(batch)]


def contents(batch):
    """Each row's, or piece's, source and ids."""
    ids, lengths = batch["input_ids"], batch["lengths"]
    offsets = batch.get("offsets", range(0, ids.size, ids.shape[1]))
    found = zip(batch["sources"].tolist(), offsets, lengths, strict=False)
    return [(source, ids.ravel()[start : start + length].tolist()) for source, start, length in found]


def made_up_losses(step):
    """Every fifth step goes unreported."""
    return {"web": 1 + step % 3, "chat": 4 - step % 2, "tiny": 0.5} if step % 5 else None


def run(paths, world_size, steps, state=None, **options):
    """The contents of each micro-batch over all ranks, and the state after each step."""
    readers = [OnlineReader(paths, rank=rank, world_size=world_size, **options) for rank in range(world_size)]
    for reader in readers if state else []:
        reader.load_state_dict(json.loads(state))
    stream, states = [], []
    for batches in islice(zip(*readers, strict=True), steps * readers[0].micro_batches):
        step = batches[0]["step"]
        stream.append((step, batches[0]["step_tokens"], sorted(c for b in batches for c in contents(b))))
        if batches[0]["ends_step"]:
            for reader in readers if made_up_losses(step) else []:
                reader.report(step, made_up_losses(step))
            (shared,) = {
                json.dumps(reader.state_dict(), sort_keys=True, allow_nan=False) for reader in readers
            }
            states.append(shared)
    return stream, states

"""Read-only handles, with which other ranks attend over the rows that one rank writes.

A reader never copies its writer's rollbacks: one that it miscounted would let it see rejected rows.
It starts from what the writer has confirmed, and the server refuses it once those rows have gone.
"""

from dataclasses import dataclass

from .contract import ENUMS
from .errors import InvalidRequest
from .ledger import Ledger, by_server
from .server import RELEASE_RETRY_SECONDS
from .tracking import Part, Stripes, Tracked, require_open


@dataclass(frozen=True)
class Share:
    """A sequence as its writer knew it at one moment. Pickle it, and send it to the other ranks."""

    sequence_id: str
    address: str
    instance_id: str  # Ranks may reach one server by different addresses.
    owner: int
    epoch: int
    lengths: tuple[int, ...]


def share(sequence: Tracked) -> Share:
    require_open([sequence])
    if sequence.stripes.parts > 1:
        raise InvalidRequest(f"sequence {sequence.id!r} is spread, so it cannot have readers")
    for layer in range(len(sequence.lengths)):
        sequence.require_no_tree(layer)
    sequence.may_have_readers = True
    [part] = sequence.parts
    address, lengths = part.server.address, tuple(sequence.lengths)
    return Share(part.id, address, part.instance_id, part.owner, sequence.epoch, lengths)


async def announce(ledger: Ledger, sequences: list[Tracked], layer: int) -> None:
    """Writes no rows to the layer, which gives it the writer's epoch and drops any unconfirmed.

    Readers wait for that epoch, which otherwise comes only with new rows. The layer must be
    claimed. This neither waits long for a server nor reports one's failure.
    """

    async def send(parts: list[Part]) -> None:
        server = parts[0].server
        for some in server.batches([part.sequence for part in parts]):
            epochs = {sequence: sequence.epoch for sequence in some}
            items = [
                it.parts[0].fields()
                | {"position": it.lengths[layer], "revision": it.take_revisions(), "epoch": epoch}
                for it, epoch in epochs.items()
            ]
            no_rows = {"rows": {"dtype": ENUMS["DTYPE_BF16"]}, "row_width": server.info.row_width}
            await server.call_briefly(
                "WriteKvBatch", RELEASE_RETRY_SECONDS, items=items, layers=[layer], **no_rows
            )
            for sequence, epoch in epochs.items():
                sequence.announced[layer] = epoch

    behind = {
        it.parts[0]
        for it in sequences
        if it.may_have_readers and it.state == "open" and it.announced.get(layer, 0) < it.epoch
    }
    if behind:
        await ledger.fleet.runtime.gather(send, by_server(behind, lambda part: part))


async def follow(ledger: Ledger, shared: Share) -> Tracked:
    """The ledger does not list a reader, since it has nothing to renew, move or release."""
    if not isinstance(shared, Share):
        raise InvalidRequest(f"shares has {shared!r}, expected what a sequence's share() returns")
    # If that instance has gone, the first decode at its address finds the sequence lost.
    fleet = ledger.fleet
    server = await fleet.find_instance(shared.instance_id) or await fleet.find(shared.address)
    if not server.has("readers"):
        raise InvalidRequest(f"{server.address} is too old for readers")
    sequence = Tracked(shared.sequence_id, Stripes(), server.info)
    sequence.is_reader = True
    sequence.lengths, sequence.epoch = list(shared.lengths), shared.epoch
    sequence.parts.append(Part(sequence, 0, server, shared.owner))
    return sequence

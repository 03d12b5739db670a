"""Has servers write their caches to their stores."""

from .errors import InvalidRequest, NotSaved
from .fleet import Fleet
from .server import Server

POLL_SECONDS = 0.02


async def save(fleet: Fleet) -> None:
    """Tries every server before it raises the first error."""

    async def save_one(server: Server) -> None:
        await fleet.refresh(server)
        if not server.has("store"):
            raise InvalidRequest(f"{server.address} has no store: see --store-dir")
        progress = await server.call("SaveCache")
        while not progress.done:
            await fleet.runtime.sleep(POLL_SECONDS)
            try:
                progress = await server.call("SaveCache", save=progress.save)
            except InvalidRequest as error:  # It has restarted.
                raise NotSaved(str(error)) from None
        if progress.error:
            raise NotSaved(f"{server.address}: {progress.error}")

    with fleet.operation():
        await fleet.survey(everyone=True)
        for error in await fleet.runtime.gather(save_one, fleet.listed()):
            if error is not None:
                raise error

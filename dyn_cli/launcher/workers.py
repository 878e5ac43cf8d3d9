"""One worker's place in the tree, through all of its restarts."""

import asyncio
import shutil

from msgspec.structs import replace

from dyn_cli.config.limits import Patience
from dyn_cli.core.tasks import race
from dyn_cli.launcher.children import Children
from dyn_cli.launcher.frontends import Frontends
from dyn_cli.launcher.offload import share_of
from dyn_cli.launcher.placement import Placement
from dyn_cli.launcher.preparation import PreparedPool
from dyn_cli.launcher.surroundings import Surroundings
from dyn_cli.link.control import Listening, Phase, WorkerUpdate
from dyn_cli.process.child import Child
from dyn_cli.worker.jobs import WorkerJob


class WorkerRole:
    child: Child

    def __init__(
        self,
        name: str,
        prepared: PreparedPool,
        placement: Placement,
        patience: Patience,
        frontends: Frontends,
        children: Children,
        around: Surroundings,
    ) -> None:
        self.name = name
        self._prepared = prepared
        self._placement = placement
        self._patience = patience
        self._frontends = frontends
        self._children = children
        self._display = around.display
        self._scratch_dir = around.files.scratch_dir(name)
        self._starts = 0
        self._news = WorkerUpdate(
            id=name,
            model=prepared.stages.card.name,
            address=str(self._scratch_dir / "link"),
            state="starting",
        )

    @property
    def is_serving(self) -> bool:
        return self._news.state == "listening" and self.child.status is None

    async def start(self) -> None:
        shutil.rmtree(self._scratch_dir, ignore_errors=True)  # the last one's sockets
        self._scratch_dir.mkdir()
        where = f" on {self._placement.summary}" if self._placement.summary else ""
        self._display.phase(self.name, Phase(f"starting{where}"))
        self._announce(state="starting", restarts=self._starts)
        self._starts += 1
        self.child = child = await self._children.spawn(
            self.name,
            "dyn_cli.worker",
            self._job(),
            python=self._prepared.python.path,
            placement=self._placement,
        )
        try:
            async with asyncio.timeout(timeout_s := self._patience.startup_timeout_s):
                engine = (await child.expect(Listening)).engine
        except TimeoutError:
            await child.condemn(
                f"did not start within {timeout_s:g} s. If it is only slow, raise "
                "--dyn-startup-timeout"
            )
            raise child.error() from None
        self._announce(state="listening", engine=engine)
        await race(
            self._frontends.linked(self.name),
            child.gone(),
            child.kill_when_frozen(self._patience.stall_timeout_s),
        )
        if child.status is not None:
            raise child.error(" while starting")
        self._display.phase(self.name, Phase("ready"), done=True)

    def note_death(self, *, parked: bool) -> None:
        self._announce(state="parked" if parked else "dead")

    def _announce(self, **changes: object) -> None:
        self._news = replace(self._news, **changes)
        self._frontends.announce(self._news)

    def _job(self) -> WorkerJob:
        pool, card = self._prepared.pool, self._prepared.stages.card
        own_tokenizer = card.tokenizer_dir if card.tokenizer_dir != card.model_dir else None
        tiers = pool.settings.tiers
        return WorkerJob(
            backend=pool.backend.name,
            engine_args=pool.engine_args(card.model_dir, own_tokenizer),
            card=card,
            postprocessor=self._prepared.stages.postprocessor,
            address=self._news.address,
            scratch_dir=str(self._scratch_dir),
            patience=self._patience,
            log_speculation=pool.settings.log_speculation,
            grammar_backend=pool.settings.grammar_backend,
            grammar_timeout_s=pool.settings.grammar_timeout_s,
            offload=share_of(tiers, len(pool.worker_ids), self._scratch_dir) if tiers else None,
        )

"""The targets of a benchmark: which can be loaded together."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from tokenpace.engine.backends.devices import free_memory
from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.request import Request
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.target import Target
from tokenpace.engine.models.loading import read_tokenizer
from tokenpace.engine.models.placer import Placed
from tokenpace.engine.serving.local import LocalServer
from tokenpace.engine.studies.bench.workloads import Workload
from tokenpace.engine.studies.filler import exact_prompt
from tokenpace.engine.text.tokenizer import Tokenizer


@dataclass(eq=False)
class Contender:
    """A target at one thread count."""

    target: Target
    asked: str
    """As it was named: a preset's name can bring a template."""
    placed: Placed | None = None
    """None for a remote target, and for one that could not be prepared."""
    threads: int | None = None
    cold_run: Run | None = None

    @property
    def on_cpu(self) -> bool:
        return self.target.traits.is_cpu

    def requests(self, workload: Workload) -> list[Request]:
        model = Target.parse(self.asked).model
        own: dict[str, object] = {"target": str(Target(model, self.target.device, self.target.precision))}
        own["threads"] = self.threads
        if workload.prompt_tokens:
            context = self.placed.ready.source.context_length if self.placed else None
            needed = workload.prompt_tokens + (workload.requests[0].settings.max_tokens or 0)
            if context and needed > context:
                raise InputError(f"{workload.name} is {needed:,} tokens, and this model's context holds {context:,}.")
            own["prompt"] = exact_prompt(workload.prompt_tokens, self._tokenizer)
        return [request.model_copy(update=own) for request in workload.requests]

    @cached_property
    def _tokenizer(self) -> Tokenizer | None:
        ready = self.placed.ready if self.placed else None
        return read_tokenizer(ready.tokenizer_folder, ready.files.trust_remote_code) if ready else None


def groups_that_fit(contenders: Sequence[Contender], local: LocalServer) -> list[list[Contender]]:
    """Each group can stay loaded, and so take turns. A target is loaded with one thread count at a time."""

    def fits(group: list[Contender], new: Contender) -> bool:
        if any(other.target == new.target for other in group):
            return False
        if new.placed is None:
            return True
        pool = local.scheduler(new.placed).pool
        sharing = [c.placed for c in (*group, new) if c.placed and local.scheduler(c.placed).pool is pool]
        free = free_memory(pool.memory)
        room = min(pool.budget_bytes, free + sum(resident.measured_bytes or 0 for resident in pool.residents()))
        return sum(placed.option.memory_bytes or 0 for placed in sharing) <= room

    groups: list[list[Contender]] = []
    for contender in contenders:
        if group := next((group for group in groups if fits(group, contender)), None):
            group.append(contender)
        else:
            groups.append([contender])
    return groups

"""When a diagram identifies direct and indirect effects, or an effect through the front door."""

from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING

import networkx as nx

from pa_sim.errors import Error, listed
from pa_sim.estimation.identification.mediation import Mediation

if TYPE_CHECKING:
    from pa_sim.diagrams import Diagram


class Paths:
    """The directed paths from a treatment to an outcome."""

    def __init__(self, diagram: "Diagram", treatment: str, outcome: str) -> None:
        drawn, self.graph = diagram.to_networkx(), nx.DiGraph()
        self.graph.add_nodes_from(drawn)
        for tail, head, bidirected in drawn.edges(data="bidirected"):
            self.graph.add_edges_from([((tail, head), tail), ((tail, head), head)] if bidirected else [(tail, head)])
        self.treatment, self.outcome = treatment, outcome
        after, before = nx.descendants(self.graph, treatment), nx.ancestors(self.graph, outcome)
        before |= nx.ancestors(self.graph, treatment)
        observed = [name for name in diagram.variables if name in before and name not in diagram.latent]
        self.between = tuple(name for name in observed if name in after)
        self.earlier = tuple(name for name in observed if name not in after and name not in (treatment, outcome))

    def mediation(self, mediators: Sequence[str], adjusted: Collection[str]) -> Mediation:
        """Pearl's (2001) conditions for natural effects. The confounders keep those that are `adjusted` anyway."""
        x, y, held = self.treatment, self.outcome, set(mediators)
        if strays := [name for name in mediators if name not in self.between]:
            raise Error(
                f"{listed(strays)} can't be a mediator: it is not an observed variable on a path from the treatment to "
                f"the outcome. Those are: {listed(self.between)}."
            )
        if self.carry_all(held):
            return Mediation(tuple(mediators), (), carries_all=True)

        def closes(given: set[str]) -> bool:
            return self._separated({x}, {y, *held}, given, {x}) and self._separated(held, {y}, given, {x, *held})

        if (confounders := self._fewest(closes, adjusted)) is None:
            raise Error(
                f"Direct and indirect effects through {listed(mediators)} are not identified: a cause that is hidden, "
                f"or that {x!r} affects, confounds them with {x!r} or {y!r}. Hold any observed one as a mediator."
            )
        return Mediation(tuple(mediators), confounders)

    def front_door(self) -> Mediation | None:
        """Mediators that carry the whole effect, and that hidden causes reach only through the treatment."""
        x, y = self.treatment, self.outcome

        def door(given: set[str]) -> set[str]:
            held = {name for name in self.between if self._separated({x}, {name}, given, {x})}
            while leaking := {name for name in held if not self._separated({name}, {y}, {x, *given}, held)}:
                held -= leaking
            return held if self.carry_all(held) else set()

        if (confounders := self._fewest(lambda given: bool(door(given)), ())) is None:
            return None
        return Mediation(tuple(name for name in self.between if name in door(set(confounders))), confounders, True)

    def carry_all(self, mediators: Collection[str]) -> bool:
        """Whether every path goes through `mediators`."""
        return not nx.has_path(nx.restricted_view(self.graph, mediators, []), self.treatment, self.outcome)

    def _separated(self, first: set[str], second: set[str], given: set[str], silenced: Collection[str]) -> bool:
        """d-separation, without the edges that leave the `silenced` variables."""
        graph = nx.restricted_view(self.graph, [], list(self.graph.out_edges(silenced)))
        return bool(nx.is_d_separator(graph, first, second, given))

    def _fewest(self, suffices: Callable[[set[str]], bool], kept: Collection[str]) -> tuple[str, ...] | None:
        """Earlier variables that suffice, with none to spare besides those `kept`: each one needs a column."""
        chosen = next((set(start) for start in (kept, self.earlier) if suffices(set(start))), None)
        if chosen is None:
            return None
        for name in self.earlier:
            if name in chosen and name not in kept and suffices(chosen - {name}):
                chosen.remove(name)
        return tuple(dict.fromkeys(name for name in (*self.earlier, *kept) if name in chosen))

"""What the attributes of nodes and edges mean, in every format. One that may change the meaning is never dropped."""

import difflib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn
from unicodedata import normalize

from pa_sim.diagrams.structure import Sketch
from pa_sim.errors import Error, listed

Marks = dict[str, Any]

TRUTH = dict.fromkeys(["true", "yes", "1", "1.0"], True) | dict.fromkeys(["false", "no", "0", "0.0"], False)
# For each attribute, the value that makes a variable latent. dagitty has latent and unobserved, or l and u; y0 has
# hidden; DoWhy has observed="no"; and pgmpy has the role latents.
LATENT_IF = {
    **dict.fromkeys(["latent", "latents", "unobserved", "unmeasured", "hidden", "l", "u"], True),
    **dict.fromkeys(["observed", "measured"], False),
}
SELECTION = ("selected", "selection", "s")
ROLES = ("exposure", "treatment", "outcome", "adjusted", "e", "o", "a")  # the question says these again
NODE_MARKS = (*LATENT_IF, *SELECTION, *ROLES, "deterministic")
EDGE_MARKS = ("bidirected", "directed", "dir", "arrowhead", "arrowtail")
KINDS = ("role", "roles", "type", "kind", "status", "edge_type")  # attributes whose value is itself a mark
DOWHY_LABEL = "unobserved confounders"
EDGE_KINDS = {"directed": False, "->": False, "bidirected": True, "<->": True, "<>": True}
DIRECTIONS = {"forward": (False, True), "back": (True, False), "both": (True, True), "none": (False, False)}
NODE_HINT = re.compile(r"latent|unobs|unmeasured|hidden|not (observed|measured)")
EDGE_HINT = re.compile(r"bi-?direct|undirected|<->|^(--|<-|o-o|o->|oo|o>|<o|o-|-o)$")
FAINT = re.compile("dashed|dotted|invis")
NEAREST_MISSPELLING = 0.8  # "latnet" is this like "latent", and no attribute of Graphviz is as like any mark


@dataclass
class MarkedGraph:
    """Nodes and edges as some format wrote them, each with its attributes. `marks` are those of the whole graph."""

    nodes: dict[str, Marks] = field(default_factory=dict)
    edges: list[tuple[str, str, Marks]] = field(default_factory=list)
    marks: Marks = field(default_factory=dict)

    def sketch(self) -> Sketch:
        sketch = Sketch(list(self.nodes), latent=self._listed_as_latent())
        for name, written in self.nodes.items():
            marks = _Marks(repr(name), written)
            if name in sketch.latent or _is_latent(name, marks):
                sketch.latent.add(name)
            if marks.truth("deterministic"):
                sketch.noiseless.add(name)
        for tail, head, written in self.edges:
            back, forward = False, True
            if written:
                marks = _Marks(f"The edge {tail} -> {head}", written)
                back, forward = _arrowheads(marks, touches_latent=tail in sketch.latent or head in sketch.latent)
            if back and forward:
                sketch.bidirected.append((tail, head))
            elif back or forward:
                sketch.directed.append((head, tail) if back else (tail, head))
        return sketch

    def _listed_as_latent(self) -> set[str]:
        """A graph may list its latent variables, as pgmpy's `latents` does."""
        latent = set[str]()
        for key, value in self.marks.items():
            if LATENT_IF.get(str(key).lower()) and len(key) > 1:
                if isinstance(value, str) and value not in self.nodes:
                    value = value.replace(",", " ").split()
                names = set(map(str, value if isinstance(value, set | frozenset | list | tuple) else [value]))
                if strays := sorted(names - self.nodes.keys()):
                    raise Error(f"The graph lists {listed(strays)} as {key}, and has no such node.")
                latent |= names
        return latent


def composed(text: str) -> str:
    """`text` with each accent joined to its letter, so that names which look the same are the same."""
    return normalize("NFC", text.removeprefix("\ufeff"))


class _Marks:
    """The attributes of one node or edge, as words in lower case."""

    def __init__(self, owner: str, written: Mapping[Any, Any]) -> None:
        self.owner, self.words = owner, dict[str, str]()
        for key, value in written.items():
            name = str(key).lower().removeprefix("is_")
            if name in KINDS:
                for kind in value if isinstance(value, set | frozenset | list | tuple) else [value]:
                    self.words[f"{name} {str(kind).lower()}"] = str(kind).lower()
                    if str(kind).lower() in (*LATENT_IF, *SELECTION) and len(str(kind)) > 1:
                        self.words[str(kind).lower()] = "true"
            elif isinstance(value, str) or name in (*NODE_MARKS, *EDGE_MARKS):
                # Graphviz gives every node each attribute, and leaves it empty where it was not set.
                unset = value is None or (name in (*NODE_MARKS, *EDGE_MARKS) and str(value) == "")
                self.words |= {} if unset else {name: str(value).strip().lower()}
            else:
                self.words[name] = ""  # a weight, or a fitted mechanism: only the name could be a mark

    def truth(self, key: str) -> bool | None:
        if key in self.words and self.words[key] not in TRUTH:
            self.refuse(key, "Write true or false")
        return TRUTH.get(self.words.get(key, ""))

    def doubtful(self, known: Collection[str], hint: re.Pattern[str]) -> str | None:
        """An attribute that is none of those `known`, but looks as if it were meant for one."""
        spelt_out = [key for key in known if len(key) > 3 and key not in (*ROLES, "arrowhead", "arrowtail")]
        for key, word in self.words.items():
            if key not in known and (
                hint.search(key)
                or hint.search(word)
                or (key == "style" and FAINT.search(word))
                or difflib.get_close_matches(key, spelt_out, 1, NEAREST_MISSPELLING)
            ):
                return key
        return None

    def refuse(self, key: str, advice: str) -> NoReturn:
        name, word = key.removesuffix(f" {self.words[key]}"), self.words[key]
        raise Error(f"{self.owner} is marked {name}{f'={word!r}' if word else ''}. {advice}.")


def _is_latent(name: str, marks: _Marks) -> bool:
    for key in filter(marks.truth, SELECTION):
        marks.refuse(key, "Selection on a variable changes what data identify, and is not supported")
    stated = {truth == latent: key for key, latent in LATENT_IF.items() if (truth := marks.truth(key)) is not None}
    if len(stated) > 1:
        marks.refuse(stated[True], f"That contradicts its mark {stated[False]}")
    if stated:
        return True in stated
    if DOWHY_LABEL in (name.lower(), marks.words.get("label")):
        return True
    point = "shape" if marks.words.get("shape") == "point" else None
    if doubtful := marks.doubtful(NODE_MARKS, NODE_HINT) or point:
        marks.refuse(doubtful, "That may mean that it is unobserved. Give it latent=true or latent=false")
    return False


def _arrowheads(marks: _Marks, *, touches_latent: bool) -> tuple[bool, bool]:
    """Whether an edge points at its tail, and at its head. An invisible edge only steers a layout, and has neither."""
    words = marks.words
    if "invis" in words.get("style", ""):
        return False, False
    if words.get("dir", "forward") not in DIRECTIONS:
        marks.refuse("dir", "Write forward, back or both")
    back, forward = DIRECTIONS[words.get("dir", "forward")]
    for end in ("arrowtail", "arrowhead"):
        if "dot" in words.get(end, ""):
            marks.refuse(end, "A circle leaves the direction open. Choose one")
    drawn = back and words.get("arrowtail") != "none", forward and words.get("arrowhead") != "none"

    kinds = {EDGE_KINDS[word] for key, word in words.items() if word in EDGE_KINDS and key.split()[0] in KINDS}
    stated = kinds | {marks.truth("bidirected")} - {None}
    if stated == {True}:
        return True, True
    if len(stated) > 1 or (stated and all(drawn)):
        raise Error(f"{marks.owner} is marked both as directed and as bidirected. Remove one mark.")
    if not any(drawn) or marks.truth("directed") is False:
        raise Error(f"{marks.owner} has no direction. Give it one or, for a hidden common cause, write dir=both.")
    if stated or all(drawn):
        return drawn
    # An edge that leaves a latent variable is often dashed, or called hidden, for that reason alone.
    if touches_latent:
        marks.words = {key: word for key, word in words.items() if key != "style" and key not in LATENT_IF}
    elif marks.truth("observed") is False or marks.truth("measured") is False:
        raise Error(f"{marks.owner} is marked as unobserved. Mark its variable instead, or write dir=both.")
    hint = EDGE_HINT if touches_latent else re.compile(f"{EDGE_HINT.pattern}|{NODE_HINT.pattern}|^confounded$")
    if doubtful := marks.doubtful(EDGE_MARKS, hint):
        marks.refuse(doubtful, "That may mean a hidden common cause. Give it bidirected=true or bidirected=false")
    return drawn

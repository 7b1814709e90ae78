"""Each format gives the diagram that it describes, and no mark that could change the meaning is lost."""

import random
from itertools import combinations
from types import SimpleNamespace

import networkx as nx
import pytest

import pa_sim as pa

pytestmark = pytest.mark.filterwarnings("ignore:'setParseAction' deprecated")  # within pydot

EDGES = "U -> X; U -> Y; X -> Y"
GML = """graph [ directed 1 %s
  node [ id 0 label "U" %s ] node [ id 1 label "X" ] node [ id 2 label "Y" ]
  edge [ source 0 target 1 ] edge [ source 0 target 2 ] edge [ source 1 target 2 ] ]"""
GML_PAIR = """graph[directed 1 node[id "X" label "X"] node[id "Y" label "Y"]
  edge[source "X" target "Y"] edge[source "X" target "Y" %s]]"""


def meaning(source):
    graph = pa.Diagram(source).to_networkx()
    edges = list(graph.edges(data="bidirected"))
    return (
        dict(graph.nodes(data="latent")),
        {(tail, head) for tail, head, bidirected in edges if not bidirected},
        {frozenset((tail, head)) for tail, head, bidirected in edges if bidirected},
    )


def marked(**marks):
    graph = nx.DiGraph([("U", "X"), ("U", "Y"), ("X", "Y")])
    graph.nodes["U"].update(marks)
    return graph


def with_latents(*names):
    graph = marked()
    graph.latents = set(names)
    return graph


def short(value):
    return str(value)[:60] if isinstance(value, str) else type(value).__name__


@pytest.mark.parametrize(
    "source",
    [
        *(
            f"{kind} {{ U [{mark}]; {EDGES} }}"
            for kind in ("dag", "digraph")
            for mark in ("latent", "latent=1", "Unobserved=True", 'observed="no"', "hidden=true", "color=red][u")
        ),
        "dag{'U' [latent] U -> 'X' [beta=0.2] U -> Y X -> Y}",
        f'digraph {{ U [label="Unobserved Confounders"]; {EDGES} }}',
        f"digraph {{ node [latent=true]; U; node [latent=false]; {EDGES} }}",
        f"digraph {{ {{ node [observed=no] U }} {EDGES} }}",
        f"digraph {{ subgraph cluster_0 {{ latent=true; U }} {EDGES} }}",
        f'digraph {{ latents="U"; {EDGES} }}',
        'digraph "a {title}" { U [latent=true, style=dashed]; U -> {X, "Y"} [style=dashed]; X:e -> Y:w }',
        "/* drawn */ strict digraph {\r\nrankdir=LR // a -- b\r\nX -> Y\r\nX -> U [dir=back]\r\nU -> Y\r\nU [l]\r\n}",
        GML % ("", 'observed "no"'),
        GML % ("", "latent 1"),
        GML % ('latents "U"', ""),
        "\n".join(nx.generate_gml(marked(hidden=True))),
        marked(observed="no"),
        marked(observed=False),
        marked(hidden=True),
        marked(roles={"latents"}),
        with_latents("U"),
    ],
    ids=short,
)
def test_a_latent_variable_stays_latent(source):
    assert meaning(source) == ({"U": True, "X": False, "Y": False}, {("U", "X"), ("U", "Y"), ("X", "Y")}, set())
    assert not pa.Diagram(source).identify("X", "Y", ["U"])


@pytest.mark.parametrize(
    "source",
    [
        *(f"digraph {{ U [{mark}]; {EDGES} }}" for mark in ("observed=yes", "latent=0", "shape=box, color=gray")),
        f"digraph {{ U [style=dashed, latent=false]; {EDGES}; Y -> U [style=invis] }}",
        f"digraph {{ subgraph cluster_a {{ label=Before; U }} {{ rank=same; X, Y }} {EDGES} }}",
        GML % ("", 'observed "yes"'),
        GML % ("", 'observed "" latent ""'),
        marked(hidden=False, weight=2.0, roles={"exposures"}),
    ],
    ids=short,
)
def test_looks_alone_change_nothing(source):
    assert meaning(source) == meaning(EDGES)


@pytest.mark.parametrize(
    "source",
    [
        "digraph { X -> Y; X -> Y [dir=both, style=dashed] }",
        "strict digraph { X -> Y; edge [dir=both]; X -> Y }",
        "digraph { X -> Y; Y <-> X }",
        "X -> Y; X -> Y [dir=both]",
        GML_PAIR % "bidirected 1",
        GML_PAIR % 'graphics [ sourceArrow "standard" targetArrow "standard" ]',
        nx.MultiDiGraph(
            [("X", "Y", {"type": "directed"}), *((*ends, {"type": "bidirected"}) for ends in ("XY", "YX"))]
        ),
        SimpleNamespace(directed=nx.DiGraph([("X", "Y")]), undirected=nx.Graph([("X", "Y")])),
    ],
    ids=short,
)
def test_a_bidirected_edge_stays_bidirected(source):
    assert meaning(source) == ({"X": False, "Y": False}, {("X", "Y")}, {frozenset("XY")})


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("dag { Z -> X, Y; X -> Y }", "braces"),
        ("digraph { Z -> X, Y; X -> Y }", "braces"),
        ("digraph { U [style=dashed]; U -> X }", "'U' is marked style='dashed'.*latent=true"),
        ("digraph { U [latnet=true]; U -> X }", "latnet"),
        ("digraph { U [observed=maybe]; U -> X }", "true or false"),
        ("digraph { U [observed=yes, hidden=yes] }", "contradicts"),
        ("digraph { subgraph cluster_0 { label=Unmeasured; { U } } U -> X }", "unmeasured"),
        ("digraph { subgraph cluster_latent { subgraph a { U } } U -> X }", "cluster_latent"),
        ("digraph { X -> Y [style=dashed] }", "bidirected=true"),
        ("digraph { X -> U [observed=no] }", "Mark its variable"),
        ("digraph { X -> Y [dir=none] }", "no direction"),
        ("digraph { X -> Y [arrowhead=odot] }", "circle"),
        ("digraph {\nX -- Y }", "line 2.*direction"),
        ("digraph { S [selected=true] }", "Selection"),
        ("digraph { latents=V; X -> Y }", "'V'.*no such node"),
        ("digraph { A -> B } digraph { B -> C }", "2 graphs"),
        ("digraph" + "{" * 40, "nested"),
        ("graph { A -- B }", "Only a dag"),
        ("graph [ node [ id 0 ] ]", "directed 1"),
        ("graph [ directed 1 edge [ source 0 target 1 ] ]", "GML"),
        (GML % ("", 'graphics [ outlineStyle "dashed" ]'), "latent=true"),
        (marked(kind="unobserved confounder"), "latent=true"),
        ("absent.dot", "no file"),
    ],
    ids=short,
)
def test_a_doubtful_mark_is_refused(source, message):
    with pytest.raises(pa.Error, match=message):
        pa.Diagram(source)


@pytest.mark.parametrize("text", [f"digraph {{\nU [observed=no]\n{EDGES}\n}}", GML % ("", "latent 1")], ids=short)
def test_a_file_saved_on_windows(text, tmp_path):
    path = tmp_path / "diagram.txt"
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert meaning(path) == meaning(str(path)) == meaning(EDGES + "; U [latent]")


NAMES = [
    "X",
    "Y",
    "z_1",
    "âge",
    "年齢",
    "Z[0]",
    "a.b",
    "a-b",
    "two words",
    'a "b"',
    "a -> b",
    "#1",
    "{;}",
    "dag",
    "it's",
]


def random_diagram(rng):
    """Some text, spelt at random, and what it means."""
    names = rng.sample(NAMES, rng.randint(2, 6))
    latent = {name: rng.random() < 0.3 for name in names}
    directed = {pair for pair in combinations(names, 2) if rng.random() < 0.5}
    bidirected = [pair for pair in combinations(names, 2) if rng.random() < 0.2]

    def spelt(name):
        return name if name in NAMES[:8] and rng.random() < 0.7 else '"' + name.replace('"', '\\"') + '"'

    def gap():
        return rng.choice(["", " ", "\t", "\u00a0"])

    lines = [
        spelt(name) + (rng.choice([" [latent]", " [u]", ' [pos="1,2", observed=no]']) if latent[name] else "")
        for name in names
    ]
    lines += [spelt(a) + gap() + rng.choice(["<->", "↔"]) + gap() + spelt(b) for a, b in bidirected]
    for cause in names:
        effects = [spelt(effect) for effect in names if (cause, effect) in directed]
        for group in ["{" + rng.choice([" ", ", "]).join(effects) + "}"] if rng.random() < 0.5 else effects:
            arrow = rng.choice(["->", "-->", "→", "<-", "←"])
            ends = (group, spelt(cause)) if arrow in "<-←" else (spelt(cause), group)
            lines.append(f"{gap()}{arrow}{gap()}".join(ends))
    rng.shuffle(lines)
    text = "".join(line + rng.choice([";", "\n", " ;\r\n", " # A -> B\n", "\n\n"]) for line in lines)
    return rng.choice(["%s", "dag {%s}", "\ufeffdag\n{\n%s}\n"]) % text, (
        latent,
        directed,
        set(map(frozenset, bidirected)),
    )


def test_random_spellings_give_the_diagram_that_was_meant():
    rng = random.Random(0)
    for _ in range(500):
        text, meant = random_diagram(rng)
        assert meaning(text) == meant, text
        assert meaning(str(pa.Diagram(text))) == meant, text


@pytest.mark.parametrize(
    ("sample", "count"),
    [(None, 3000), (f'digraph g {{ U [observed="no"]; {{A B}} -> U; {EDGES} }}', 300), (GML % ("", "latent 1"), 500)],
    ids=["dagitty", "DOT", "GML"],
)
def test_damaged_text_is_read_or_refused_and_never_crashes(sample, count):
    rng, read = random.Random(1), 0
    scraps = [*"{}[]\"',;=\\#<>-\n \0", "", "->", "<->", "--", "dag", "digraph", "graph", "node", "latent", "1"]
    for _ in range(count):
        text = sample or random_diagram(rng)[0]
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(text) + 1)
            text = text[:at] + rng.choice(scraps) + text[at + rng.choice([0, 1, 5, 100]) :]
        try:
            diagram = pa.Diagram(text)
        except pa.Error:
            continue
        read += 1
        assert meaning(str(diagram)) == meaning(diagram), text
    assert 0.02 * count < read < 0.9 * count

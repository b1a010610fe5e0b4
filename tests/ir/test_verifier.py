import pytest

import hostler as hl
from hostler.ir import ops
from hostler.ir.graph import Graph, Node, Value
from hostler.ir.specs import parse_type
from hostler.ir.verifier import verify
from hostler.location import Location

FLOAT, INT = parse_type("f32[2]"), parse_type("i32[2]")
X, I = Value(FLOAT, None), Value(INT, None)  # noqa: E741


def node(op, operand, type=FLOAT):
    made = Node(op, (operand,), Location("model.py", 7))
    made.results = (Value(type, None, made),)
    return made


FIRST = node(ops.Sin(), X)
SECOND = node(ops.Sin(), *FIRST.results)
OPEN_REGION = Graph([Value(FLOAT, None)], [FIRST], FIRST.results)


def test_a_valid_graph_passes():
    verify(Graph([X], [FIRST, SECOND], SECOND.results))


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (Graph([X], [SECOND, FIRST], []), "not defined before it\n  model.py:7"),
        (Graph([X], [FIRST, FIRST], []), "a second time"),
        (Graph([X, X], [], []), "two inputs"),
        (Graph([X], [], FIRST.results), "does not define"),
        (Graph([X], [node(ops.Sin(), X, INT)], []), r"gives \(f32\[2\]\), not \(i32\[2\]\)"),
        (Graph([I], [node(ops.Sin(), I, INT)], []), "takes floating.*\n  model.py:7"),
        (Graph([X], [node(ops.Call("f", OPEN_REGION), X)], []), "not defined before it"),
    ],
    ids=["order", "twice", "inputs", "outputs", "result type", "type rule", "open region"],
)
def test_a_broken_graph_is_refused(graph, message):
    with pytest.raises(hl.Error, match=message):
        verify(graph)

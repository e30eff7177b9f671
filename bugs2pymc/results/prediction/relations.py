"""A program as a flat list of relations, and the dependencies between its names."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from bugs2pymc.syntax import tree
from bugs2pymc.syntax.walk import find_referenced_names, get_children, walk_tree

SHAPE_FUNCTIONS = ("length", "dim")


@dataclass(frozen=True, eq=False)
class NestedRelation:
    relation: tree.Relation
    loops: tuple[tree.Loop, ...]  # outermost first
    is_in_data_block: bool = False

    @property
    def name(self) -> str:
        return self.relation.target.name

    @property
    def counters(self) -> dict[str, tree.Loop]:
        return {loop.counter: loop for loop in self.loops}

    def collect_input_refs(self) -> list[tree.Ref]:
        """Return the array references on the right side, including those inside indices."""
        _, *inputs = get_children(self.relation)
        nodes = (node for expr in inputs if expr is not None for node in walk_tree(expr))
        return [node for node in nodes if isinstance(node, tree.Ref) and node.name not in self.counters]

    def collect_extent_names(self) -> set[str]:
        """Return the names that determine which elements the relation defines."""
        exprs = [*(loop.iterable for loop in self.loops), *filter(None, self.relation.target.indices)]
        return {name for expr in exprs for name in find_referenced_names(expr)} - self.counters.keys()


def flatten_program(program: tree.Program) -> list[NestedRelation]:
    def iterate_relations(
        statements: Iterable[tree.Statement], loops: tuple[tree.Loop, ...], is_in_data_block: bool
    ) -> Iterator[NestedRelation]:
        for statement in statements:
            if isinstance(statement, tree.Loop):
                yield from iterate_relations(statement.body, (*loops, statement), is_in_data_block)
            else:
                yield NestedRelation(statement, loops, is_in_data_block)

    return [*iterate_relations(program.data, (), True), *iterate_relations(program.model, (), False)]


def build_program(original: tree.Program, relations: Sequence[NestedRelation]) -> tree.Program:
    """Return `original` with only `relations` as its statements, and only the declarations of their targets."""
    blocks: dict[bool, list[tree.Statement]] = {True: [], False: []}
    for item in relations:
        statement: tree.Statement = item.relation
        for loop in reversed(item.loops):
            statement = replace(loop, body=(statement,))
        blocks[item.is_in_data_block].append(statement)
    names = {item.name for item in relations}
    declarations = tuple(declaration for declaration in original.declarations if declaration.name in names)
    return replace(original, declarations=declarations, data=tuple(blocks[True]), model=tuple(blocks[False]))


class NameDependencies:
    """Dependencies between whole arrays, through values, indices, loop bounds and declared extents."""

    def __init__(self, relations: Sequence[NestedRelation], declarations: Iterable[tree.Ref] = ()) -> None:
        self._relations = relations
        self._parents: dict[str, set[str]] = defaultdict(set)
        stochastic_names = {item.name for item in relations if isinstance(item.relation, tree.Stochastic)}
        for item in relations:
            _, *inputs = get_children(item.relation)
            exprs = [*inputs, *item.relation.target.indices, *(loop.iterable for loop in item.loops)]
            nodes = [node for expr in exprs if expr is not None for node in walk_tree(expr)]
            # length(y) does not depend on the values of y.
            shape_arguments = {
                id(argument)
                for node in nodes
                if isinstance(node, tree.Call) and node.name in SHAPE_FUNCTIONS
                for argument in node.args
                if isinstance(argument, tree.Ref) and argument.name in stochastic_names
            }
            names = {node.name for node in nodes if isinstance(node, tree.Ref) and id(node) not in shape_arguments}
            self._parents[item.name] |= names - item.counters.keys()
        for declaration in declarations:
            self._parents[declaration.name] |= find_referenced_names(declaration) - {declaration.name}

    def find_ancestors(self, *names: str) -> set[str]:
        """Return the strict ancestors of `names`. Only a recursively defined array is its own ancestor."""
        ancestors: set[str] = set()
        worklist = list(names)
        while worklist:
            new_parents = self._parents[worklist.pop()] - ancestors
            ancestors |= new_parents
            worklist += new_parents
        return ancestors

    def select_relations(self, names: Collection[str]) -> list[NestedRelation]:
        """Return the relations that define `names` and their ancestors."""
        required_names = {*names, *self.find_ancestors(*names)}
        return [item for item in self._relations if item.name in required_names]

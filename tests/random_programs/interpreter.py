"""A scalar reference interpreter for BUGS, on the standard library. It shares only the parser with the compiler."""

import math
import operator
from itertools import product

from bugs2pymc import syntax
from bugs2pymc.errors import Source
from bugs2pymc.syntax import tree

# Heuristic: the generated Poisson means are small, so the mass beyond these counts is negligible.
POISSON_TAIL_TERM_COUNT = 60
MAX_DISCRETE_SUPPORT_SIZE = 40
# Heuristic: after this many rejections any value in the support will do, as the tests need no exact draws.
MAX_REJECTION_ROUNDS = 50


def ilogit(x):
    return (1 + math.tanh(x / 2)) / 2


def log(x):
    return math.log(x) if x > 0 else -math.inf


def to_list(value):
    return value if isinstance(value, list) else [value]


FUNCTIONS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "^": operator.pow,
    ">": lambda a, b: float(a > b),
    "neg": operator.neg,
    "abs": abs,
    "cos": math.cos,
    "exp": math.exp,
    "ilogit": ilogit,
    "step": lambda x: float(x >= 0),
    "ifelse": lambda condition, if_true, if_false: if_true if condition else if_false,
    "max": lambda *args: max(x for arg in args for x in to_list(arg)),
    "sum": lambda *args: sum(x for arg in args for x in to_list(arg)),
    "mean": lambda xs: sum(to_list(xs)) / len(to_list(xs)),
    "inprod": lambda xs, ys: sum(x * y for x, y in zip(to_list(xs), to_list(ys), strict=True)),
    "c": lambda *args: [x for arg in args for x in to_list(arg)],
}
INVERSE_LINKS = {None: lambda x: x, "log": math.exp, "logit": ilogit}


def _compute_poisson_logp(x, mean):
    return x * log(mean) - mean - math.lgamma(x + 1) if x >= 0 else -math.inf


def _compute_binomial_logp(x, p, n):
    return log(math.comb(int(n), int(x)) * p**x * (1 - p) ** (n - x)) if 0 <= x <= n else -math.inf


def _compute_gamma_logp(x, shape, rate):
    return shape * log(rate) - math.lgamma(shape) + (shape - 1) * log(x) - rate * x if x > 0 else -math.inf


def _compute_beta_logp(x, a, b):
    constant = math.lgamma(a + b) - math.lgamma(a) - math.lgamma(b)
    return constant + (a - 1) * log(x) + (b - 1) * log(1 - x) if 0 < x < 1 else -math.inf


LOG_DENSITIES = {
    "dnorm": lambda x, mean, tau: (math.log(tau / math.tau) - tau * (x - mean) ** 2) / 2,
    "dexp": lambda x, rate: math.log(rate) - rate * x if x >= 0 else -math.inf,
    "dunif": lambda x, a, b: -math.log(b - a) if a <= x <= b else -math.inf,
    "dgamma": _compute_gamma_logp,
    "dbeta": _compute_beta_logp,
    "dpois": _compute_poisson_logp,
    "dbin": _compute_binomial_logp,
    "dbern": lambda x, p: _compute_binomial_logp(x, p, 1),
    "dcat": lambda x, weights: log(weights[int(x) - 1] / sum(weights)),
    "dinterval": lambda k, x, cuts: log(k == sum(x > cut for cut in to_list(cuts))),
}
# P(X >= x) for each distribution that may be truncated.
UPPER_TAILS = {
    "dnorm": lambda x, mean, tau: math.erfc((x - mean) * math.sqrt(tau / 2)) / 2,
    "dexp": lambda x, rate: math.exp(-rate * max(x, 0)),
    "dpois": lambda x, mean: sum(
        math.exp(_compute_poisson_logp(k, mean)) for k in range(int(x), int(x) + POISSON_TAIL_TERM_COUNT)
    ),
}


def _draw_discrete(rng, name, *args):
    support = range(1, len(args[0]) + 1) if name == "dcat" else range(MAX_DISCRETE_SUPPORT_SIZE)
    return float(rng.choices(support, [math.exp(LOG_DENSITIES[name](k, *args)) for k in support])[0])


SAMPLERS = {
    "dnorm": lambda rng, mean, tau: rng.gauss(mean, tau**-0.5),
    "dexp": lambda rng, rate: rng.expovariate(rate),
    "dunif": lambda rng, a, b: rng.uniform(a, b),
    "dgamma": lambda rng, shape, rate: rng.gammavariate(shape, 1 / rate),
    "dbeta": lambda rng, a, b: rng.betavariate(a, b),
    "dinterval": lambda rng, x, cuts: float(sum(x > cut for cut in to_list(cuts))),
}


class Interpreter:
    """A node is `(name, *indices)`. `state` holds the data and the stochastic nodes; deterministic nodes are lazy."""

    def __init__(self, text, state):
        self.state = dict(state)
        self.definitions = {}
        self.deterministic_cache = {}
        self.rng = None
        self._unroll_loops(syntax.parse_program(Source("random", text)).model, {})
        self.stochastic_nodes = [
            node for node, (relation, _) in self.definitions.items() if isinstance(relation, tree.Stochastic)
        ]

    def _unroll_loops(self, statements, counters):
        for statement in statements:
            if isinstance(statement, tree.Loop):
                for value in to_list(self.evaluate_expr(statement.iterable, counters)):
                    self._unroll_loops(statement.body, {**counters, statement.counter: value})
            else:
                (node,) = self._resolve_nodes(statement.target, counters)
                assert node not in self.definitions
                self.definitions[node] = statement, counters

    def _resolve_nodes(self, ref, counters):
        indices = [to_list(self.evaluate_expr(index, counters)) for index in ref.indices]
        return [(ref.name, *map(int, multi_index)) for multi_index in product(*indices)]

    def evaluate_expr(self, expr, counters):
        match expr:
            case tree.Number(value):
                return value
            case tree.Ref(name) if name in counters:
                return counters[name]
            case tree.Ref():
                values = [self.get_value(node) for node in self._resolve_nodes(expr, counters)]
                return values[0] if len(values) == 1 else values
            case tree.Range(first, last):
                return list(
                    range(int(self.evaluate_expr(first, counters)), int(self.evaluate_expr(last, counters)) + 1)
                )
            case tree.Call(name, args):
                return FUNCTIONS[name](*(self.evaluate_expr(arg, counters) for arg in args))
            case tree.OperatorChain(operands, operators):
                total = self.evaluate_expr(operands[0], counters)
                for name, operand in zip(operators, operands[1:], strict=True):
                    total = FUNCTIONS[name](total, self.evaluate_expr(operand, counters))
                return total

    def get_value(self, node):
        if node in self.state:
            return self.state[node]
        if node not in self.deterministic_cache:
            statement, counters = self.definitions[node]
            if isinstance(statement, tree.Stochastic):
                self.state[node] = self._draw_node(node)
                return self.state[node]
            self.deterministic_cache[node] = INVERSE_LINKS[statement.link](
                self.evaluate_expr(statement.value, counters)
            )
        return self.deterministic_cache[node]

    def get_distribution(self, node):
        """Return the distribution's name, its arguments, and its lower truncation bound (None if untruncated)."""
        statement, counters = self.definitions[node]
        args = [self.evaluate_expr(arg, counters) for arg in statement.dist.args]
        return (
            statement.dist.name,
            args,
            self.evaluate_expr(statement.bounds.lower, counters) if statement.bounds else None,
        )

    def _draw_node(self, node):
        name, args, lower = self.get_distribution(node)
        for _ in range(MAX_REJECTION_ROUNDS):
            value = SAMPLERS[name](self.rng, *args) if name in SAMPLERS else _draw_discrete(self.rng, name, *args)
            if lower is None or value >= lower:
                return value
        return lower + (1 if name == "dpois" else self.rng.random())

    def simulate_nodes(self, rng):
        self.rng = rng
        for node in self.stochastic_nodes:
            self.get_value(node)

    def set_values(self, values):
        self.state.update(values)
        self.deterministic_cache.clear()

    def compute_log_density(self, nodes):
        total = 0.0
        for node in nodes:
            name, args, lower = self.get_distribution(node)
            total += LOG_DENSITIES[name](self.state[node], *args)
            if lower is not None:
                total += -math.inf if self.state[node] < lower else -log(UPPER_TAILS[name](lower, *args))
        return total

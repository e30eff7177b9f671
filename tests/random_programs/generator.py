"""A generator of valid BUGS programs. Each production defines a vector from earlier ones; statements are shuffled."""

from dataclasses import dataclass
from random import Random

import numpy as np

from tests.random_programs.interpreter import Interpreter


@dataclass(frozen=True)
class Vector:
    name: str
    indices: tuple[int, ...]  #  # the 1-based indices of its defined elements, not always contiguous
    kind: str  # real, positive, unit, binary, category (1 to 3) or count

    @property
    def is_contiguous(self):
        return self.indices == tuple(range(1, len(self.indices) + 1))


@dataclass(frozen=True)
class Program:
    text: str
    data: dict
    interpreter: Interpreter  #  # holds a value for every stochastic node
    observed: frozenset

    def __repr__(self):
        return f"{self.text}\n{self.data}"


class ProgramGenerator:
    def __init__(self, rng: Random):
        self.rng, self.name_count = rng, 0
        self.statements, self.data, self.vectors = [], {}, []
        self.observed_fractions = {}  #  # for each stochastic array, the probability that an element is observed

    def generate_name(self):
        self.name_count += 1
        return self.rng.choice(["a", "b.", "T", "np_"]) + str(self.name_count)

    def add_data_vector(self, values):
        name = self.generate_name()
        self.data[name] = np.array(values, float)
        return name

    def generate_literal(self):
        return f"({self.rng.randint(-9, 9) / 10})"

    def generate_access(self, size, kinds=None):
        """Return an expression that accesses an earlier vector, for a counter `i` in `1:size`; None if none matches."""
        rng = self.rng
        candidates = [vector for vector in self.vectors if kinds is None or vector.kind in kinds]
        if not candidates:
            return None
        vector = rng.choice(candidates + candidates[-2:])
        name, length = vector.name, len(vector.indices)
        index_vector = self.add_data_vector([rng.choice(vector.indices) for _ in range(size + 1)])
        templates = [
            f"{name}[{rng.choice(vector.indices)}]",
            f"{name}[{index_vector}[i]]",
            f"{name}[{index_vector}[i + 1]]",
        ]
        if vector.is_contiguous and length >= size:
            templates += [f"{name}[i]"] * 3 + [f"{name}[{size + 1} - i]"]
        if vector.is_contiguous and kinds is None:
            templates += [f"mean({name}[1:{length}])", f"sum({name}[1:{index_vector}[i]])"]
            templates += [f"inprod({name}[1:{length}], {self.add_data_vector(range(length))}[1:{length}])"]
        if vector.is_contiguous and length >= 3 and rng.random() < 0.6:
            if category := rng.random() < 0.7 and kinds != ("category",) and self.generate_access(size, ("category",)):
                return f"{name}[{category}]"
            if binary := kinds is None and self.generate_access(size, ("binary",)):
                return f"{name}[{binary} + 1]"
        return rng.choice(templates)

    def generate_real_expr(self, size, depth=2):
        rng = self.rng
        if depth == 0 or rng.random() < 0.4:
            covariate = f"{self.add_data_vector([rng.randint(-9, 9) / 7 for _ in range(size)])}[i]"
            return (rng.random() < 0.8 and self.generate_access(size)) or rng.choice(
                [self.generate_literal(), covariate, "(i / 3)"]
            )
        templates = [
            "({} + {})",
            "({} - {})",
            "({} * cos({}))",
            "max({}, {})",
            "(-{} / (1 + {}^2))",
            "ifelse(i > 1, {}, {})",
        ]
        return rng.choice(templates).format(
            self.generate_real_expr(size, depth - 1), self.generate_real_expr(size, depth - 1)
        )

    def generate_positive_expr(self, size):
        return self.rng.choice(
            ["2", f"exp(cos({self.generate_real_expr(size)}))", f"(0.5 + ilogit({self.generate_real_expr(size)}))"]
        )

    def generate_probability_expr(self, size):
        return self.rng.choice(
            ["0.3", f"ilogit(cos({self.generate_real_expr(size)}))", self.generate_access(size, ("unit",)) or "0.6"]
        )

    def generate_distribution(self, size, lagged_expr="0"):
        rng = self.rng
        mean, positive_expr, probability_expr = (
            f"{self.generate_real_expr(size)} + {lagged_expr} / 2",
            self.generate_positive_expr(size),
            self.generate_probability_expr(size),
        )
        if lagged_expr != "0":
            positive_expr, probability_expr = (
                f"{positive_expr} * exp(cos({lagged_expr}))",
                f"{probability_expr} * (0.2 + {lagged_expr}) / (1.5 + {lagged_expr})",
            )
        effect, indicator = (
            self.generate_access(size, ("positive",)) or "1",
            self.generate_access(size, ("binary",)) or "1",
        )
        return rng.choice(
            [
                ("real", f"dnorm({mean}, {positive_expr})"),
                ("real", f"dnorm({mean}, {positive_expr})"),
                ("real", f"dnorm(cos({mean}), {positive_expr}) T(cos({self.generate_real_expr(size)}), )"),
                ("real", f"dunif(-1, {effect})"),
                ("positive", f"dexp({positive_expr})" + rng.choice(["", " T(0.2, )"])),
                ("positive", f"dgamma(1 + {positive_expr}, 2)"),
                ("unit", f"dbeta(1 + {positive_expr}, 2)"),
                ("binary", f"dbern({probability_expr})"),
                ("binary", f"dbern({indicator} * {probability_expr})"),
                ("category", f"dcat(c({positive_expr}, 1, {probability_expr}))"),
                ("count", f"dbin({probability_expr}, 2)"),
                ("count", f"dpois({effect} * {positive_expr})" + rng.choice(["", "", " T(1, )"])),
            ]
        )

    def add_loop(self, loop_range, body):
        self.statements.append(f"for (i in {loop_range}) {{ {body} }}")

    def add_stochastic_vector(self, name, size):
        kind, distribution = self.generate_distribution(size)
        indices = tuple(range(1, size + 1))
        if self.rng.random() < 0.2:
            indices = tuple(sorted(self.rng.sample(indices, self.rng.randint(1, size))))
            self.add_loop(f"c({', '.join(map(str, indices))})", f"{name}[i] ~ {distribution}")
        else:
            self.add_loop(f"1:{size}", f"{name}[i] ~ {distribution}")
        # An unobserved Poisson count has too many states to enumerate.
        self.observed_fractions[name] = 1 if "dpois" in distribution else self.rng.choice([0, 0, 0.6, 1])
        return Vector(name, indices, kind)

    def add_deterministic_vector(self, name, size):
        link, kind = self.rng.choice([("", "real"), ("log", "positive"), ("logit", "unit")])
        split = self.rng.randint(0, size)  # either loop may be empty
        for loop_range in (f"1:{split}", f"({split} + 1):{size}"):
            value = self.generate_real_expr(size)
            self.add_loop(loop_range, f"{link}({name}[i]) <- cos({value})" if link else f"{name}[i] <- {value}")
        return Vector(name, tuple(range(1, size + 1)), kind)

    def add_recurrence(self, name, size):
        first_index, loop_range, lagged_expr = self.rng.choice(
            [(1, f"2:{size}", "i - 1"), (size, f"1:({size} - 1)", "i + 1")]
        )
        self.statements.append(f"{name}[{first_index}] <- 1")
        if self.rng.random() < 0.3:
            self.add_loop(
                loop_range,
                f"{name}[i] <- {name}[{lagged_expr}] "
                f"{self.rng.choice(['+', '/ 2 -', '*'])} {self.generate_real_expr(size)}",
            )
            return Vector(name, tuple(range(1, size + 1)), "real")
        intermediate_name = self.generate_name()
        self.add_loop(loop_range, f"{intermediate_name}[i] <- abs({name}[{lagged_expr}])")
        kind, distribution = self.generate_distribution(size, f"{intermediate_name}[i]")
        self.add_loop(loop_range, f"{name}[i] ~ {distribution}")
        self.observed_fractions[name] = 1 if "dpois" in distribution else self.rng.choice([0, 0, 0.5])
        return Vector(name, tuple(range(1, size + 1)), "positive" if kind == "unit" else kind)

    def add_ragged_array(self, name, size):
        lengths = self.add_data_vector([self.rng.randint(1, 2), *(self.rng.randint(0, 2) for _ in range(size - 1))])
        mean = f"{self.generate_real_expr(size)} * j"
        self.add_loop(
            f"1:{size}",
            f"for (j in 1:{lengths}[i]) {{ {name}[i, j] ~ dnorm({mean}, {self.generate_positive_expr(size)}) }}",
        )
        self.observed_fractions[name] = 0.8

    def add_censored_vector(self, name, size):
        vector = Vector(name, tuple(range(1, size + 1)), "real")
        distribution = self.rng.choice(
            [f"dexp({self.generate_positive_expr(size)})", f"dnorm(cos({self.generate_real_expr(size)}), 1)"]
        )
        censoring_limits = self.add_data_vector([self.rng.randint(1, 9) / 8 for _ in range(size)])
        cutpoints = self.rng.choice(
            [
                f"{censoring_limits}[i]",
                f"c(0.05, {censoring_limits}[i], 1.5)",
                f"ilogit({self.generate_real_expr(size)})",
            ]
        )
        interval_name = self.generate_name()
        self.add_loop(f"1:{size}", f"{name}[i] ~ {distribution}{self.rng.choice(['', ' T(0.01, )'])}")
        self.add_loop(f"1:{size}", f"{interval_name}[i] ~ dinterval({name}[i], {cutpoints})")
        self.observed_fractions |= {name: 0.4, interval_name: 0.9}
        return vector if self.rng.random() < 0.4 else None

    def add_observations(self, vector):
        """Add observed children of `vector`, so that it is more often latent than generated."""
        name, size = self.generate_name(), self.rng.randint(1, 4)
        value = f"{vector.name}[{self.add_data_vector([self.rng.choice(vector.indices) for _ in range(size)])}[i]]"
        conjugate_likelihoods = {
            "positive": f"dpois({value} * {self.generate_positive_expr(size)})",
            "unit": f"dbin({value}, 3)",
        }
        self.add_loop(f"1:{size}", f"{name}[i] ~ {conjugate_likelihoods.get(vector.kind, f'dnorm({value}, 2)')}")
        self.observed_fractions[name] = 1


def generate_program(rng: Random) -> Program:
    generator = ProgramGenerator(rng)
    productions = [generator.add_stochastic_vector] * 4 + [
        generator.add_deterministic_vector,
        generator.add_recurrence,
        generator.add_recurrence,
        generator.add_ragged_array,
        generator.add_censored_vector,
    ]
    for production in [
        generator.add_stochastic_vector,
        *rng.choices(productions, k=rng.randint(1, 4)),
        generator.add_stochastic_vector,
    ]:
        if vector := production(generator.generate_name(), rng.randint(2, 4)):
            generator.vectors.append(vector)
    for vector in generator.vectors:
        if rng.random() < 0.6:
            generator.add_observations(vector)
    rng.shuffle(generator.statements)
    text = "model {\n" + "\n".join(generator.statements) + "\n}"
    data = {name: values for name, values in generator.data.items() if f"{name}[" in text}
    interpreter = Interpreter(text, {(name, i + 1): x for name in data for i, x in enumerate(data[name].tolist())})
    interpreter.simulate_nodes(rng)
    observed_nodes = frozenset(
        node for node in interpreter.stochastic_nodes if rng.random() < generator.observed_fractions[node[0]]
    )
    for name, *multi_index in sorted(observed_nodes):
        shape = np.max([node[1:] for node in interpreter.definitions if node[0] == name], axis=0)
        data.setdefault(name, np.full(shape, np.nan))[tuple(np.subtract(multi_index, 1))] = interpreter.state[
            name, *multi_index
        ]
    return Program(text, data, interpreter, observed_nodes)

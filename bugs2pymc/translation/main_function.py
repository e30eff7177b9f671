"""Build the `main` function of a translation, which samples the model and prints a summary."""

from collections.abc import Collection, Mapping

from bugs2pymc.analysis.scheduling import schedule_statements
from bugs2pymc.codegen.source_tree import CodeLine, Docstring, Line, Suite, Template
from bugs2pymc.ir.graph import Role, Statement, Stochastic
from bugs2pymc.library.code import Code, make_call, make_literal
from bugs2pymc.semantics import monitors
from bugs2pymc.semantics.model import Model
from bugs2pymc.translation.idioms.noncentering import RandomEffect, StandardNormals
from bugs2pymc.translation.marginal_form import MarginalizedTerm
from bugs2pymc.translation.statement_printer import StatementPrinter

CHAIN_COUNT = 4  # the usual minimum for R-hat; PyMC's default may be 2. Gibbs steps are too slow for more
DISCRETE_DRAW_COUNT = 3000  # per chain; heuristic: Gibbs and Metropolis steps need more draws than NUTS
HIERARCHICAL_DRAW_COUNT = 2000  # per chain; heuristic: the parameters of latent series and effects mix slowly

MAIN_GUARD = Template("""
    if __name__ == "__main__":
        main()
""")
PRIOR_SAMPLING = Template("""
    # No unknown is informed by data, so the prior is the posterior.
    with build_model(load_data()):
        draws = pm.sample_prior_predictive(4000)["prior"].to_dataset()
""")
MARGINAL_PRIOR_SAMPLING = """
    # Every unknown that the data inform is marginalized, so no Markov chain is needed.
    with {build_call} as model:
        names = [var.name for var in model.free_RVs + model.deterministics]
        draws = pm.sample_prior_predictive(4000, var_names=names)["prior"].to_dataset()
"""
POSTERIOR_SAMPLING = """
    with {build_call}:
        idata = {sample_call}
"""
POSTERIOR_DRAWS = Template('draws = idata["posterior"].to_dataset()')
DIVERGENCE_COUNT = Template('print("Divergences:", int(idata["sample_stats"]["diverging"].sum()))')
WARNING_FILTER = Template("""
    # No variable that is drawn next has a potential.
    warnings.filterwarnings("ignore", "The effect of Potentials")
""")
PREDICTIVE_SAMPLING = """
    with {build_call} as model:
        names = [var.name for var in model.free_RVs + model.deterministics]
        idata = pm.sample_posterior_predictive(idata, var_names=names)
    draws = idata["posterior_predictive"].to_dataset()
"""
SUMMARY = Template("""
    with np.errstate(divide="ignore", invalid="ignore"):  # a constant has no R-hat
        print(az.summary(draws, var_names=REPORTED, ci_prob=0.95))
    return draws
""")


def build_main_sections(
    printer: StatementPrinter,
    model: Model,
    deferred_statements: Collection[Statement],
    build_keywords: Mapping[str, bool],
) -> list[list[Line]]:
    """Return the definitions of `REPORTED` and `main`, or no section if the model has no variable to report."""
    # The summary covers entire arrays, and an observed array with missing values is mostly data.
    observed_arrays = {statement.target.name for statement in model.graph.get_stochastic(Role.OBSERVED)}
    monitored_arrays = [array for array in monitors.select_monitors(model.graph) if array in printer.names.pymc_names]
    labels = [
        printer.names.pymc_names[array]
        for array in [array for array in monitored_arrays if array not in observed_arrays] or monitored_arrays
    ]
    reported_labels = [label for label in labels if label in printer.declared_labels] or printer.declared_labels
    if not reported_labels:
        return []
    docstring = Docstring(["Sample, print a summary, and return the draws."])
    return [
        [CodeLine(("REPORTED",), make_literal([*reported_labels]))],
        [
            Suite(
                "def",
                make_call("main"),
                [docstring, *_build_sampling_lines(printer, deferred_statements, build_keywords), SUMMARY],
            )
        ],
    ]


def _build_sampling_lines(
    printer: StatementPrinter, deferred_statements: Collection[Statement], build_keywords: Mapping[str, bool]
) -> list[Line]:
    def build_call(**keywords: bool) -> Code:
        return make_call("build_model", make_call("load_data"), **keywords, **build_keywords)

    unobserved_statements = printer.graph.get_stochastic(Role.LATENT, Role.GENERATED)
    families = [s.distribution.family for s in unobserved_statements if s not in deferred_statements]
    if not families:
        is_marginal = any(isinstance(statement, MarginalizedTerm) for statement in unobserved_statements)
        return [Template(MARGINAL_PRIOR_SAMPLING, {"build_call": build_call()}) if is_marginal else PRIOR_SAMPLING]
    uses_nuts = not all(family.is_discrete for family in families)
    has_recurrence = any(
        statement not in deferred_statements and isinstance(statement, Stochastic)
        for component in schedule_statements(printer.graph)
        if component.levels is not None
        for statement in component.statements
    )
    has_effects = any(isinstance(statement, RandomEffect | StandardNormals) for statement in unobserved_statements)
    if any(family.is_discrete for family in families):
        draw_counts, keywords = [DISCRETE_DRAW_COUNT], {}
    else:
        draw_counts, keywords = [HIERARCHICAL_DRAW_COUNT] * (has_recurrence or has_effects), {"chains": CHAIN_COUNT}
    sample_call = make_call("pm.sample", *draw_counts, **keywords, **({"target_accept": 0.9} if uses_nuts else {}))
    first_call = build_call(predict=False) if deferred_statements else build_call()
    lines: list[Line] = [Template(POSTERIOR_SAMPLING, {"build_call": first_call, "sample_call": sample_call})]
    lines += [DIVERGENCE_COUNT] * uses_nuts
    if not deferred_statements:
        return [*lines, POSTERIOR_DRAWS]
    return [
        *lines,
        *[WARNING_FILTER] * printer.has_potentials,
        Template(PREDICTIVE_SAMPLING, {"build_call": build_call()}),
    ]

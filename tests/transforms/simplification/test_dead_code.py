from bugs2pymc.transforms.simplification.dead_code import eliminate_dead_code
from tests.transforms.integrals import NA, build_graph


def count_remaining_rows(body, **data):
    return {
        statement.target.name: statement.iterations.row_count
        for statement in eliminate_dead_code(build_graph(body, **data)).graph.statements
    }


def test_predictions_are_removed_and_constant_likelihood_is_kept():
    body = "m ~ dnorm(0, 1); y ~ dnorm(m, 1); z ~ dpois(2); e <- exp(m); new ~ dpois(e)"
    assert count_remaining_rows(body, y=1, z=3) == {"m": 1, "y": 1, "z": 1}


def test_mostly_live_deterministic_keeps_all_rows():
    body = "b ~ dnorm(0, 1); for (i in 1:4) { m[i] <- b * i; y[i] ~ dnorm(m[i], 1) }"
    assert count_remaining_rows(body, y=[1, 2, 3, NA])["m"] == 4
    assert count_remaining_rows(body, y=[1, NA, NA, NA])["m"] == 1


def test_rows_that_read_removed_elements_are_removed():
    body = "for (i in 1:4) { b[i] ~ dnorm(0, 1); m[i] <- b[i] * i; y[i] ~ dnorm(m[i], 1) }"
    assert count_remaining_rows(body, y=[1, 2, 3, NA]) == {"b": 3, "m": 3, "y": 3}

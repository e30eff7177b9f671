import numpy as np
import pytest

from bugs2pymc import pyjags

DATA = {"N": 4, "y": np.ma.masked_array([3, 5, 4, 99], [0, 0, 0, 1])}


def make_model(**options):
    return pyjags.Model(file="model.bug", data=DATA, chains=2, adapt=0, seed=1, progress_bar=False, **options)


def test_samples_have_the_layout_of_pyjags():
    model = make_model()
    model.update(100)
    samples = model.sample(3001, thin=3)
    assert {name: draws.shape for name, draws in samples.items()} == {
        **dict.fromkeys(("N", "rate", "future"), (1, 1001, 2)),
        "y": (4, 1001, 2),
        "b": (2, 2, 1001, 2),
    }
    assert samples["rate"].mean() == pytest.approx(13 / 4, abs=0.12)
    assert samples["y"][3].mean() == pytest.approx(13 / 4, abs=0.25)
    np.testing.assert_allclose(samples["b"][1, 0], 3 * samples["rate"][0])
    assert model.iteration == 3101
    assert model.state[1]["future"] == samples["future"][0, -1, 1]
    assert model.parameters[1]["y"].tolist() == [None, None, None, samples["y"][3, -1, 1]]
    assert model.data["y"].tolist() == [3, 5, 4, None]


def test_successive_calls_give_new_draws_and_a_seed_reproduces_them():
    model = make_model(init=make_model().parameters)
    first_samples = model.sample(50, vars=["rate"])
    draws = model.sample_more(50, first_samples)["rate"]
    assert not np.isin(draws[0, 51:], draws[0, :49]).any()
    np.testing.assert_array_equal(make_model(init=make_model().parameters).sample(100, ["rate"])["rate"], draws)
    assert model.sample(2000, ["b"], monitor_type="mean")["b"][1, 1] == pytest.approx([13, 13], abs=0.6)


def test_undefined_elements_are_masked():
    draws = pyjags.Model(b"model { x[2] ~ dnorm(0, 1) }", chains=1).sample(3, ["x"])["x"]
    assert draws.mask[:, 0, 0].tolist() == [True, False]


def test_bad_arguments_are_rejected():
    with pytest.raises(ValueError, match="chains is 2"):
        make_model(init=[{}])
    with pytest.raises(pyjags.JagsError, match="did you mean rate"):
        make_model().sample(10, ["rat"])

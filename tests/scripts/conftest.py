import pytest

MODEL = """model {
  for (i in 1:N) { y[i] ~ dpois(rate) }
  rate ~ dgamma(1, 1)
  future ~ dpois(rate)
  b[1, 1] <- 0
  b[1, 2] <- 2 * rate
  b[2, 1] <- 3 * rate
  b[2, 2] <- 4 * rate
}
"""


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch):
    """A Poisson model whose `rate` has the posterior Gamma(13, 4)."""
    (tmp_path / "model.bug").write_text(MODEL)
    (tmp_path / "data.R").write_text("N <- 3\ny <- c(3, 5, 4)\n")
    (tmp_path / "data.txt").write_text("list(N = 3, y = c(3, 5, 4))")
    monkeypatch.chdir(tmp_path)
    return tmp_path

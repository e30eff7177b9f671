"""Posterior prediction for new data, without refitting. `docs/prediction.md` states the rules."""

from bugs2pymc.results.prediction.draws import Prediction, predict_new_data

__all__ = ["Prediction", "predict_new_data"]

"""Rescaling of draws so large or small that their moments, or Matplotlib's axis limits, overflow or underflow."""

import numpy as np

# Fourth powers, which the Gelman-Rubin factor needs, stay far inside the float64 range of 1e-308 to 1e308.
MAX_UNSCALED_EXPONENT = 50
MIN_SCALE_EXPONENT = -307  # smaller powers of ten are subnormal


def compute_scale(values: np.ndarray, axis: int | tuple[int, ...] | None = None) -> np.ndarray:
    """Return the divisor of `values` along `axis`: 1, or the power of ten of an extreme largest finite magnitude."""
    magnitude = np.max(np.abs(values, dtype=float), axis=axis, where=np.isfinite(values), initial=0)
    exponent = np.floor(np.log10(np.where(magnitude > 0, magnitude, 1)))
    return np.where(abs(exponent) > MAX_UNSCALED_EXPONENT, 10 ** np.maximum(exponent, MIN_SCALE_EXPONENT), 1)


def normalize_elements(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `draws` (chain, draw, element) divided by the scale of each element, and those scales."""
    scales = compute_scale(draws, axis=(0, 1))
    return (draws if (scales == 1).all() else draws / scales), scales


def format_scaled_label(label: str, scale: float | np.ndarray) -> str:
    return label if scale == 1 else f"{label} (in units of {scale:.0e})".lstrip()

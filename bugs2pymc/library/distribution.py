"""The entry of a distribution: its properties, its NumPy implementation and the code that declares it in PyMC."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from bugs2pymc.library.batches import apply_in_chunks, broadcast_arguments, compute_batch_shape, unbroadcast_arguments
from bugs2pymc.library.code import CallCode, Code, Printable, make_call, make_literal, make_runtime_name
from bugs2pymc.library.domains import REAL_LINE, UNIT_INTERVAL, Domain, Param, Support
from bugs2pymc.library.entry import Entry, make_scalar_signature
from bugs2pymc.library.formulas import call_without_warnings, combine_conditions, compile_numpy_function
from bugs2pymc.library.traits import Conjugacy, FieldStructure, Formulas, LocationScale, ObservableFunction, PyMCForm

type PreprocessedCall = tuple[Distribution, list[int | np.ndarray]]

# Heuristic: each round is cheap, but an interval that fails this often has little mass and is faster to invert.
MAX_REJECTION_ROUNDS = 8
# A difference of linear-scale probabilities below this keeps fewer than 10 digits, so the log scale is used.
MIN_LINEAR_SCALE_MASS = 1e-6
# Close to the smallest normal float64 (2e-308), with a finite logarithm and reciprocal.
MIN_POSITIVE_VALUE = 1e-300
# Exceeds the rounding error of a log cdf, so that quantile(cdf(k)) is k and not k + 1.
DISCRETE_QUANTILE_TOLERANCE = 1e-13


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Distribution(Entry):
    """A distribution. Other code reads its facts from these fields, and never tests its name."""

    params: tuple[Param, ...]
    formulas: Formulas
    signature: str = ""  # all scalars if omitted
    param_converter: Callable[..., tuple[Any, ...]] = lambda *params: params  # accepts arrays and `Code`
    base: Distribution | None = None  # if set, supplies draws and moments at the converted parameters
    support: Support = REAL_LINE
    constraints: tuple[Domain, ...] = ()  # joint conditions on the parameters, each worded as a clause
    is_discrete: bool = False
    is_fractional: bool = False  # a count distribution whose density also accepts non-integers
    is_proper: bool = True
    is_drawable: bool = True  # if False, draws are NaN, and MCMC samples the node even with no observed descendant
    # Emits the declaration without its name; a None result selects the runtime formulas.
    pymc_emitter: Callable[..., CallCode | None] = lambda *_: None
    truncated_emitter: Callable[..., CallCode | None] = lambda *_: None  # (lower, upper, *params); None unless exact
    sampler: Callable[..., Any] | None = None  # (rng, *params); the default inverts the cdf
    typical_formula: Callable[..., Any] | None = None  # default: the median, a vector's mean, or an interior point
    mean_formula: Callable[..., Any] = lambda *_: np.nan
    variance_formula: Callable[..., Any] = lambda *_: np.nan  # the variance of each element
    # Faster than the runtime series on NumPy arrays, but not accurate in the far tails.
    scipy_cdf: Callable[..., Any] | None = None
    scipy_quantile: Callable[..., Any] | None = None
    scratch_size: Callable[[int, int], int] | None = None  # for memory-intensive formulas; see `apply_in_chunks`
    preprocessor: Callable[..., PreprocessedCall] | None = None  # converts constant arguments to density arguments
    # Takes the value of each argument, or None for one that is not constant. Returns None if it needs such a value.
    field_structure: Callable[..., FieldStructure | None] | None = None

    is_flat: bool = False  # the density is 1 throughout the support
    is_potential: bool = False  # the density ignores the value
    is_uniform: bool = False  # the parameters are only the bounds of the support
    observable_function: ObservableFunction | None = None
    location_scale: LocationScale | None = None
    conjugacy: Conjugacy | None = None
    conjugate_priors: Mapping[str, str] = field(default_factory=dict)  # the name of each parameter's conjugate prior
    # Both take an expression builder `call(function_name, *args)` first, and return a gamma's shape and rate.
    gamma_statistics: Callable[..., tuple] | None = None  # (call, x, *params): what `x` adds to a conjugate gamma prior
    gamma_params: Callable[..., tuple] | None = None  # (call, *params): for a special case of the gamma distribution
    is_categorical: bool = False  # the first parameter holds the weights of the values 1..K
    has_trial_count: bool = False  # the second parameter is the number of trials
    has_fixed_total: bool = False  # the elements add up to the second parameter
    is_zero_at_zero: bool = False  # an element is 0 wherever the first parameter is 0
    has_integer_values: bool = True  # if False, a discrete value is a copy of a parameter, of any magnitude
    has_unconstrained_elements: bool = False  # a vector with support on all of R^n, not a simplex, plane or cone
    has_mean_parameter: bool = False  # the first parameter is the mean of `base`, and sets no other parameter of it
    has_kriging_entries: bool = False  # NAME.pred and NAME.unipred are its conditional distributions at new sites
    is_partly_observable: bool = False
    fractional_variant: str | None = None  # the internal entry for non-integer data in the WinBUGS dialect
    pymc_form: PyMCForm = field(default_factory=PyMCForm)

    def __post_init__(self) -> None:
        if not self.signature:
            object.__setattr__(self, "signature", make_scalar_signature(len(self.params)))

    @property
    def has_cdf(self) -> bool:
        return self.formulas.tails is not None

    @property
    def is_censoring(self) -> bool:
        """Whether an observed value restricts the first argument to an interval."""
        return self.observable_function in (ObservableFunction.INTERVAL, ObservableFunction.ROUND)

    @property
    def is_bernoulli(self) -> bool:
        return self.is_discrete and not self.out_dims and self.support == UNIT_INTERVAL

    @property
    def is_normal(self) -> bool:
        """Whether the value itself, not its logarithm, is univariate or multivariate normal."""
        return self.location_scale is not None and self.location_scale.is_normal and not self.is_log_scale

    @property
    def is_log_scale(self) -> bool:
        return self.location_scale is not None and self.location_scale.is_log_scale

    @property
    def has_precision(self) -> bool:
        """Whether the first two parameters are a location and a precision."""
        return self.location_scale is not None and self.location_scale.scale_param == "precision"

    def is_conjugate_to(self, prior: Distribution, param_index: int = 0) -> bool:
        """Return whether `prior` is the conjugate prior of the parameter at `param_index`."""
        return param_index < len(self.params) and self.conjugate_priors.get(self.params[param_index].name) == prior.name

    # NumPy implementation

    def has_valid_params(self, *params: Any) -> np.ndarray:
        """Return whether `params` satisfy their domains and the constraints, for each batch element."""
        domain_masks = [param.domain.contains_values(value) for param, value in zip(self.params, params, strict=True)]
        return combine_conditions(
            [*domain_masks, *(constraint.contains_values(*params) for constraint in self.constraints)]
        )

    def compute_support(self, *params: Any) -> tuple[np.ndarray, np.ndarray]:
        lower, upper = (
            self._evaluate_formula(self.formulas.limits, (), params)
            if self.formulas.limits
            else self._resolve_support(params)
        )
        return np.asarray(lower, dtype=float), np.asarray(upper, dtype=float)

    def log_density(self, x: Any, *params: Any) -> np.ndarray:
        return apply_in_chunks(
            self._evaluate_log_density, (x, *params), (self.out_dims, *self.arg_dims), self.scratch_size
        )

    def compute_log_mass(self, lower: Any, upper: Any, *params: Any) -> np.ndarray:
        """Return log P(lower <= X <= upper)."""
        args, dims = (lower, upper, *params), ((), (), *self.arg_dims)
        if not self.scipy_cdf:
            return apply_in_chunks(self._evaluate_log_mass, args, dims, self.scratch_size)
        lower, upper, *broadcast_params = broadcast_arguments(args, dims)
        cdf_values = [
            np.where(np.isinf(bound), bound > 0, call_without_warnings(self.scipy_cdf, bound, *broadcast_params))
            for bound in (lower, upper)
        ]
        log_mass = np.array(call_without_warnings(np.log, cdf_values[1] - cdf_values[0]))
        is_far_tail = ~(log_mass > np.log(MIN_LINEAR_SCALE_MASS))
        log_mass[is_far_tail] = apply_in_chunks(
            self._evaluate_log_mass,
            [arg[is_far_tail] for arg in (lower, upper, *broadcast_params)],
            dims,
            self.scratch_size,
        )
        return log_mass

    def quantile(self, q: Any, *params: Any) -> np.ndarray:
        """Return the smallest x with P(X <= x) >= q."""
        q = np.asarray(q, dtype=float)
        lower, upper = self.compute_support(*params)
        if self.formulas.quantile:
            x = self._evaluate_formula(self.formulas.quantile, (q,), params)
        elif self.scipy_quantile:
            x = call_without_warnings(self.scipy_quantile, q, *params)
        else:
            x = self._invert_cdf(
                call_without_warnings(np.log, q) - DISCRETE_QUANTILE_TOLERANCE * self.is_discrete, lower, upper, params
            )
        x = np.where(q == 0, lower, np.where(q == 1, upper, x))
        return np.where(self.has_valid_params(*params) & (q >= 0) & (q <= 1), x, np.nan)

    def draw_values(self, rng: np.random.Generator, *params: Any) -> np.ndarray:
        """Draw one value for each batch element; NaN where `params` are invalid."""
        return apply_in_chunks(
            partial(self._draw_if_valid, rng), self._broadcast_params(params), self.arg_dims, self.scratch_size
        )

    def draw_truncated(self, rng: np.random.Generator, lower: Any, upper: Any, *params: Any) -> np.ndarray:
        """Draw from the distribution truncated to [lower, upper]; NaN where that interval has zero mass."""
        shape = np.broadcast_shapes(np.shape(lower), np.shape(upper), self._compute_batch_shape(params))
        lower, upper = (np.broadcast_to(bound, shape).ravel() for bound in (lower, upper))
        flat_params = [
            param.reshape(len(lower), *param.shape[len(shape) :]) for param in self._broadcast_params(params, shape)
        ]
        values = np.full(len(lower), np.nan)
        pending_indices = np.arange(len(lower))
        for _ in range(1 if self.formulas.quantile else MAX_REJECTION_ROUNDS):
            proposals = self.draw_values(rng, *(param[pending_indices] for param in flat_params))
            is_accepted = (proposals >= lower[pending_indices]) & (proposals <= upper[pending_indices])
            values[pending_indices[is_accepted]] = proposals[is_accepted]
            pending_indices = pending_indices[~is_accepted]
            if not pending_indices.size:
                return values.reshape(shape)
        values[pending_indices] = self._compute_truncated_quantile(
            rng.random(pending_indices.size),
            lower[pending_indices],
            upper[pending_indices],
            [param[pending_indices] for param in flat_params],
        )
        return values.reshape(shape)

    def compute_typical_value(self, *params: Any) -> np.ndarray:
        """Return a central value at which the density is positive."""
        params = tuple(self._broadcast_params(params))
        if self.base:
            return self.base.compute_typical_value(*self._convert_params(params))
        if self.typical_formula:
            return self.clip_to_interior(call_without_warnings(self.typical_formula, *params))
        if self.has_cdf:
            return self.clip_to_interior(self.quantile(0.5, *params))
        if self.out_dims:
            return self.mean(*params)
        lower, upper = (
            np.broadcast_to(bound, self._compute_batch_shape(params)) for bound in self.compute_support(*params)
        )
        midpoint = np.where(np.isinf(upper), lower + 1, call_without_warnings(np.add, lower, upper) / 2)
        return np.where(np.isinf(lower), np.minimum(upper - 1, 0), np.floor(midpoint) if self.is_discrete else midpoint)

    def mean(self, *params: Any) -> np.ndarray:
        return self._evaluate_moment(self.base.mean if self.base else self.mean_formula, params)

    def variance(self, *params: Any) -> np.ndarray:
        return self._evaluate_moment(self.base.variance if self.base else self.variance_formula, params)

    def _evaluate_log_density(self, x: Any, *params: Any) -> np.ndarray:
        logp = self._evaluate_formula(self.formulas.logp, (x,), params)
        is_in_support = ~np.isnan(logp)
        if self.is_discrete:
            is_in_support = is_in_support & np.all(x == np.floor(x), axis=tuple(range(-len(self.out_dims), 0)))
        return np.where(is_in_support, logp, -np.inf)

    def _evaluate_log_mass(self, lower: Any, upper: Any, *params: Any) -> np.ndarray:
        def evaluate_interval(lower: np.ndarray, upper: np.ndarray, *params: np.ndarray) -> np.ndarray:
            # An infinite bound needs no tail evaluation.
            bounds = (None, upper) if (lower == -np.inf).all() else (lower, None if (upper == np.inf).all() else upper)
            return compile_numpy_function(self._mass_function_name)(
                compile_numpy_function(self._tails_function_name), *bounds, *self._convert_params(params)
            )

        log_mass = call_without_warnings(evaluate_interval, *np.broadcast_arrays(lower, upper), *params)
        return np.where(self.has_valid_params(*params) & ~np.isnan(log_mass), log_mass, -np.inf)

    def _draw_if_valid(self, rng: np.random.Generator, *params: np.ndarray) -> np.ndarray:
        is_valid = self.has_valid_params(*unbroadcast_arguments(params, self.arg_dims))
        if is_valid.all():
            return self._draw_unchecked(rng, params)
        is_valid = np.broadcast_to(is_valid, self._compute_batch_shape(params))
        valid_draws = self._draw_unchecked(rng, [param[is_valid] for param in params])
        values = np.full(is_valid.shape + valid_draws.shape[1:], np.nan)
        values[is_valid] = valid_draws
        return values

    def _convert_params(self, params: Sequence[np.ndarray]) -> Sequence[Any]:
        """Return the formulas' parameters. A matrix that several rows share is converted only once."""
        if self.base is None:
            return self.param_converter(*params)
        return self.base._broadcast_params(
            call_without_warnings(self.param_converter, *unbroadcast_arguments(params, self.arg_dims)),
            self._compute_batch_shape(params),
        )

    @property
    def _tails_function_name(self) -> str:
        assert self.formulas.tails is not None, f"{self.name} has no cdf"
        return self.formulas.tails

    @property
    def _mass_function_name(self) -> str:
        return "compute_discrete_log_mass" if self.is_discrete or self.is_fractional else "compute_log_mass"

    def _evaluate_formula(self, function_name: str, leading_args: tuple[Any, ...], params: Sequence[Any]) -> Any:
        function = compile_numpy_function(function_name)
        return call_without_warnings(lambda *params: function(*leading_args, *self._convert_params(params)), *params)

    def _resolve_support(self, params: Sequence[Any]) -> tuple[Any, Any]:
        params_by_name = {param.name: value for param, value in zip(self.params, params, strict=True)}
        lower, upper = (
            params_by_name[bound] if isinstance(bound, str) else bound for bound in vars(self.support).values()
        )
        return lower, upper

    def _compute_batch_shape(self, params: Sequence[Any]) -> tuple[int, ...]:
        return compute_batch_shape(params, self.arg_dims)

    def _broadcast_params(self, params: Sequence[Any], batch_shape: tuple[int, ...] | None = None) -> list[np.ndarray]:
        return broadcast_arguments(params, self.arg_dims, batch_shape)

    def _evaluate_moment(self, moment: Callable[..., Any], params: Sequence[Any]) -> np.ndarray:
        params = self._broadcast_params(params)
        value = np.asarray(
            call_without_warnings(moment, *(self._convert_params(params) if self.base else params)), dtype=float
        )
        return value if self.out_dims else np.broadcast_to(value, self._compute_batch_shape(params))

    def _draw_unchecked(self, rng: np.random.Generator, params: Sequence[np.ndarray]) -> np.ndarray:
        if self.base:
            return self.clip_to_interior(self.base.draw_values(rng, *self._convert_params(params)))
        if self.sampler:
            return self.clip_to_interior(call_without_warnings(partial(self.sampler, rng), *params))
        if not self.has_cdf:
            return np.full(self._compute_batch_shape(params), np.nan)
        return self.clip_to_interior(self.quantile(rng.random(self._compute_batch_shape(params)), *params))

    def clip_to_interior(self, values: Any) -> np.ndarray:
        """Clip `values` that were rounded to a boundary of a fixed support, where the density may be infinite."""
        if self.is_discrete or self.is_fractional or self.out_dims or self.support.lower != 0:
            return np.array(values, dtype=float)
        return np.asarray(
            np.clip(
                values, MIN_POSITIVE_VALUE, np.nextafter(1, 0) if self.support.upper == 1 else 1 / MIN_POSITIVE_VALUE
            )
        )

    def _compute_truncated_quantile(
        self, fraction: np.ndarray, lower: np.ndarray, upper: np.ndarray, params: list[np.ndarray]
    ) -> np.ndarray:
        """Return the `fraction` quantile of the distribution truncated to [lower, upper]."""
        support_lower, support_upper = self.compute_support(*params)
        lower, upper = np.maximum(lower, support_lower), np.minimum(upper, support_upper)
        log_mass = self.compute_log_mass(lower, upper, *params)
        values = np.full(len(fraction), np.nan)
        if self.formulas.quantile or self.scipy_quantile:
            q = np.exp(self.compute_log_mass(-np.inf, lower, *params)) + fraction * np.exp(log_mass)
            values = np.where(log_mass > np.log(MIN_LINEAR_SCALE_MASS), self.quantile(q, *params), np.nan)
        if (is_far_tail := ~np.isfinite(values) & (log_mass > -np.inf)).any():
            target = np.log(fraction[is_far_tail]) + log_mass[is_far_tail]
            values[is_far_tail] = self._invert_cdf(
                target, lower[is_far_tail], upper[is_far_tail], [param[is_far_tail] for param in params]
            )
        return self.clip_to_interior(np.clip(values, lower, upper))

    def _invert_cdf(
        self, target: np.ndarray, lower: np.ndarray, upper: np.ndarray, params: Sequence[Any]
    ) -> np.ndarray:
        """Return the smallest x with log P(lower <= X <= x) >= target."""
        shape = np.broadcast_shapes(target.shape, lower.shape, upper.shape, self._compute_batch_shape(params))
        start = lower if (lower > self.compute_support(*params)[0]).any() else -np.inf
        low, high = np.broadcast_to(lower, shape), np.broadcast_to(upper, shape)
        return compile_numpy_function("bisect_predicate")(
            lambda x: self.compute_log_mass(start, x, *params) >= target, low, high, self.is_discrete
        )

    # Code generation

    def emit_declaration(
        self, args: Sequence[Code], lower: Code | None = None, upper: Code | None = None, is_normalized: bool = True
    ) -> CallCode:
        """Emit the call, without a name, that declares a PyMC variable whose value equals that of the BUGS node."""
        args = [_to_float_literal(arg) for arg in args]
        lower, upper = (None if bound is None else _to_float_literal(bound) for bound in (lower, upper))
        if lower is None and upper is None:
            declaration = self.pymc_emitter(*args)
        else:
            declaration = self.truncated_emitter(lower, upper, *args) if is_normalized or not self.is_proper else None
        return declaration or self._emit_custom_distribution(args, lower, upper, is_normalized and self.is_proper)

    def emit_log_density(self, value: Code, args: Sequence[Code]) -> Code:
        """Emit the log density. Unlike in `pm.logp`, an invalid parameter gives -inf only for its own element."""
        return make_call(make_runtime_name(self.formulas.logp), value, *self.param_converter(*args))

    def emit_log_mass(self, lower: Code | None, upper: Code | None, args: Sequence[Code]) -> Code:
        return make_call(
            make_runtime_name(self._mass_function_name),
            make_runtime_name(self._tails_function_name),
            lower,
            upper,
            *self.param_converter(*args),
        )

    def emit_quantile(self, q: Code, args: Sequence[Code]) -> Code:
        args = self.param_converter(*args)
        if self.formulas.quantile:
            return make_call(make_runtime_name(self.formulas.quantile), q, *args)
        tails = make_runtime_name(self._tails_function_name)
        if self.is_discrete:
            return make_call(make_runtime_name("search_discrete_quantile"), tails, q, *args)
        return make_call(
            make_runtime_name("search_continuous_quantile"), make_runtime_name(self.formulas.logp), tails, q, *args
        )

    def _emit_custom_distribution(
        self, args: list[Code], lower: Code | None, upper: Code | None, is_normalized: bool
    ) -> CallCode:
        converted_args = self.param_converter(*args)
        options: dict[str, Printable] = {"tails": make_runtime_name(self._tails_function_name)} if self.has_cdf else {}
        options |= {key: bound for key, bound in (("lower", lower), ("upper", upper)) if bound is not None}
        if (lower is not None or upper is not None) and not is_normalized:
            options["truncated"] = False
        if self.formulas.limits:
            options["support"] = make_call(make_runtime_name(self.formulas.limits), *converted_args)
        elif self.support != REAL_LINE:
            bounds = self._resolve_support(args)
            options["support"] = tuple(None if bound in (-np.inf, np.inf) else bound for bound in bounds)
        if self.is_discrete:
            options["discrete"] = True
        if re.search(r"\w", signature := (self.base or self).signature):
            options["signature"] = signature
        if self.out_dims:
            options["interval"] = make_runtime_name("VectorInterval")
        return make_call(
            make_runtime_name("from_density"), make_runtime_name(self.formulas.logp), *converted_args, **options
        )


def derive_fields(base: Distribution, param_converter: Callable[..., tuple[Any, ...]]) -> dict[str, Any]:
    """Return the fields of an entry that reparameterizes `base` through `param_converter`."""
    return {
        "base": base,
        "formulas": base.formulas,
        "param_converter": param_converter,
        "is_discrete": base.is_discrete,
        "pymc_emitter": lambda *args: base.pymc_emitter(*map(make_literal, param_converter(*args))),
    }


def _to_float_literal(arg: Code) -> Code:
    """Convert a literal to float: PyTensor stores a small integer as int8, which `pm.Beta(100, 100)` overflows."""
    return arg if arg.value is None else make_literal(float(arg.value))

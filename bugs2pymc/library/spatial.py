"""The GeoBUGS areal and geostatistical priors, and the JAGS random walk."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bugs2pymc.lazy_imports import csgraph, sparse
from bugs2pymc.library.code import make_call, make_runtime_name
from bugs2pymc.library.continuous import DNORM
from bugs2pymc.library.distribution import Distribution, PreprocessedCall, derive_fields
from bugs2pymc.library.domains import (
    ANY_NUMBER,
    CONSECUTIVE,
    COUNT,
    POSITIVE,
    POSITIVE_DEFINITE,
    REAL,
    Domain,
    Param,
    make_array_domain,
    make_params,
)
from bugs2pymc.library.entry import Function
from bugs2pymc.library.formulas import compile_numpy_function, make_call_emitter, make_dispatcher, make_numpy_caller
from bugs2pymc.library.multivariate import DMNORM, DMNORM_VCOV
from bugs2pymc.library.traits import FieldStructure, Formulas, SparseMatrix

type OptionalConstant = np.ndarray | None  # None if the argument is not a constant

_NO_FORMULAS = Formulas("")  # for an entry that its preprocessor always replaces
_VECTOR = make_array_domain(REAL)
_ADJACENCY_TABLE = Domain("derived from adj and num", lambda table: np.True_)  # already validated by the preprocessor
_KAPPA_DOMAIN = Domain("above 0 and at most 2", lambda kappa: (kappa > 0) & (kappa <= 2))
WEIGHT_SYMMETRY_TOLERANCE = 1e-3  # relative; heuristic: data files often give weights with few digits


def _build_edge_list(adj: OptionalConstant, num: OptionalConstant) -> tuple[np.ndarray, np.ndarray]:
    """Return the zero-based (area, neighbour) indices of each entry of `adj`."""
    if adj is None or num is None:
        raise ValueError("adj and num must be data, and the same in each iteration of a loop")
    if not COUNT.contains_values(num).all() or num.sum() != len(adj):
        raise ValueError(f"num must count each area's neighbours: it sums to {num.sum():g}, and adj lists {len(adj)}")
    area = np.repeat(np.arange(len(num)), num.astype(int))
    if (is_invalid := ~COUNT.contains_values(adj - 1) | (adj > len(num)) | (adj == area + 1)).any():
        k = is_invalid.argmax()
        raise ValueError(f"adj[{k + 1}] is {adj[k]:g}, but must be one of the other {len(num) - 1} areas")
    return area, adj.astype(int) - 1


def _check_symmetry(area: np.ndarray, neighbour: np.ndarray, weights: OptionalConstant, n: int, label: str) -> None:
    edge_keys, reverse_keys = area * n + neighbour, neighbour * n + area
    if (is_unmatched := ~np.isin(reverse_keys, edge_keys)).any():
        i, j = area[is_unmatched][0] + 1, neighbour[is_unmatched][0] + 1
        raise ValueError(f"area {i} lists area {j} as a neighbour, but area {j} does not list area {i}")
    if weights is not None:
        edge_order, reverse_order = np.argsort(edge_keys, kind="stable"), np.argsort(reverse_keys, kind="stable")
        if (
            is_asymmetric := ~np.isclose(
                weights[edge_order], weights[reverse_order], rtol=WEIGHT_SYMMETRY_TOLERANCE, atol=0
            )
        ).any():
            k = edge_order[is_asymmetric][0]
            raise ValueError(f"{label} must be symmetric, but differs for areas {area[k] + 1} and {neighbour[k] + 1}")


def _preprocess_intrinsic_car(
    internal_entry: Distribution,
    adj: OptionalConstant,
    weights: OptionalConstant,
    num: OptionalConstant,
    precision: OptionalConstant,
) -> PreprocessedCall:
    area, neighbour = _build_edge_list(adj, num)
    assert num is not None
    n = len(num)
    _check_symmetry(area, neighbour, weights, n, "a weight")
    is_edge = np.ones(len(area), bool) if weights is None else weights != 0
    adjacency = sparse.coo_array((np.ones(is_edge.sum()), (area[is_edge], neighbour[is_edge])), shape=(n, n))
    component_count, labels = csgraph.connected_components(adjacency, directed=False)
    free_areas = np.delete(np.arange(n), np.unique(labels, return_index=True)[1])
    return internal_entry, [area, neighbour, 1, labels == np.arange(component_count)[:, None], free_areas, 3]


def _build_intrinsic_car(
    name: str, description: str, logp_name: str, random_name: str | None, precision: Param, **fields: Any
) -> tuple[Distribution, Distribution]:
    """Return the public entry, and the internal entry to which its preprocessor converts it."""
    precision_dims, output_dims = ("(p,p)", "(p,n)") if precision.domain is POSITIVE_DEFINITE else ("()", "(n)")
    sampler_name = make_runtime_name(random_name) if random_name else None

    def make_zero_field(*args: np.ndarray) -> np.ndarray:
        return np.zeros((*args[-1].shape[: -1 if output_dims == "(p,n)" else None], args[3].shape[-1]))

    internal_entry = Distribution(
        name=f"{name}.pairs",
        is_internal=True,
        params=(
            *make_params(
                area=_ADJACENCY_TABLE,
                neighbour=_ADJACENCY_TABLE,
                weights=_VECTOR,
                parts=_ADJACENCY_TABLE,
                free=_ADJACENCY_TABLE,
            ),
            precision,
        ),
        signature=f"(m),(m),(m),(c,n),(r),{precision_dims}->{output_dims}",
        formulas=Formulas(logp_name),
        is_proper=False,
        pymc_emitter=lambda *args: make_call(
            make_runtime_name("create_intrinsic_car"),
            internal_entry.signature,
            make_runtime_name(logp_name),
            sampler_name,
            *args,
        ),
        sampler=lambda rng, *args: (
            compile_numpy_function(sampler_name.text)(*args, rng=rng)
            if sampler_name
            else make_zero_field(*args) * np.nan
        ),
        is_drawable=random_name is not None,
        mean_formula=make_zero_field,
        **fields,
    )
    public_entry = Distribution(
        name=name,
        description=description,
        params=(
            *make_params(adj=make_array_domain(ANY_NUMBER), weights=_VECTOR, num=make_array_domain(ANY_NUMBER)),
            precision,
        ),
        signature=f"(m),(m),(n),{precision_dims}->{output_dims}",
        formulas=_NO_FORMULAS,
        is_proper=False,
        preprocessor=partial(_preprocess_intrinsic_car, internal_entry),
    )
    return public_entry, internal_entry


def _build_edge_matrix(area: np.ndarray, neighbour: np.ndarray, values: np.ndarray, size: int) -> SparseMatrix:
    """Return the symmetric part of the matrix with `values` at (`area`, `neighbour`)."""
    rows, columns = np.r_[area, neighbour].astype(np.intp), np.r_[neighbour, area].astype(np.intp)
    return SparseMatrix(size, rows, columns, np.r_[values, values] / 2)


def _build_laplacian(area: np.ndarray, neighbour: np.ndarray, weights: np.ndarray, size: int) -> SparseMatrix:
    """Return the matrix of the quadratic form that sums `weights` times half the squared differences."""
    rows, columns = np.r_[area, area, neighbour], np.r_[neighbour, area, neighbour]
    return _build_edge_matrix(rows, columns, np.r_[-weights, weights / 2, weights / 2], size)


def _build_car_structure(
    area: np.ndarray,
    neighbour: np.ndarray,
    weights: OptionalConstant,
    components: np.ndarray,
    free_areas: np.ndarray,
    precision: OptionalConstant,
) -> FieldStructure | None:
    if weights is None:
        return None
    size = components.shape[-1]
    pivots = np.delete(np.arange(size), free_areas.astype(np.intp))
    terms = (((5,), _build_laplacian(area, neighbour, weights, size)),)
    return FieldStructure(terms, component_labels=components.argmax(axis=0), pivots=pivots)


def _build_random_walk_structure(tau: OptionalConstant, times: OptionalConstant) -> FieldStructure | None:
    if times is None:
        return None
    size, steps = len(times), np.arange(len(times) - 1)
    terms = (((0,), _build_laplacian(steps, steps + 1, np.full(size - 1, 2.0), size)),)
    return FieldStructure(terms, component_labels=np.zeros(size, np.intp), pivots=np.array([size - 1]))


def _build_proper_car_structure(
    mu: OptionalConstant, area: np.ndarray, neighbour: np.ndarray, c: np.ndarray, m: np.ndarray, *_: OptionalConstant
) -> FieldStructure:
    areas = np.arange(len(m))
    dependence = _build_edge_matrix(area, neighbour, -c / m[area.astype(np.intp)], len(m))
    return FieldStructure((((6,), SparseMatrix(len(m), areas, areas, 1 / m)), ((6, 7), dependence)), mean_index=0)


CAR_NORMAL = _build_intrinsic_car(
    "car.normal",
    "Intrinsic normal CAR; it sums to 0 in each connected component of the map",
    "car_normal_logp",
    "car_normal_random",
    Param("tau", POSITIVE),
    field_structure=_build_car_structure,
)


def _preprocess_connected_car(*args: OptionalConstant) -> PreprocessedCall:
    entry, new_args = _preprocess_intrinsic_car(CAR_NORMAL[1], *args)
    if (component_count := len(np.asarray(new_args[3]))) > 1:
        raise ValueError(
            f"dcar_normal is supported on a connected map, and this one has {component_count} components: "
            "link them, or use car.normal in a plain BUGS model, which fixes the mean of each at 0"
        )
    return entry, new_args


# NIMBLE's dcar_normal leaves the means of separate components free, so it equals car.normal only on a connected map.
CAR_CONNECTED = replace(CAR_NORMAL[0], name="car.connected", is_internal=True, preprocessor=_preprocess_connected_car)
CAR_L1 = _build_intrinsic_car(
    "car.l1", "car.normal with absolute differences", "car_l1_logp", None, Param("tau", POSITIVE)
)
MV_CAR = _build_intrinsic_car(
    "mv.car",
    "car.normal for x[1:p, 1:N], with a p by p precision",
    "car_vector_logp",
    "car_vector_random",
    Param("Omega", POSITIVE_DEFINITE),
    field_structure=_build_car_structure,
)
DRW1 = Distribution(
    name="drw1",
    description="Random walk with steps of precision tau; an unobserved one sums to 0",
    params=make_params(tau=POSITIVE, t=CONSECUTIVE),
    signature="(),(n)->(n)",
    formulas=Formulas("random_walk_logp"),
    is_proper=False,
    pymc_emitter=lambda tau, times: make_call(make_runtime_name("create_random_walk"), tau, times),
    sampler=lambda rng, tau, times: compile_numpy_function("random_walk_random")(tau, times, rng),
    mean_formula=lambda tau, times: np.zeros(times.shape),
    field_structure=_build_random_walk_structure,
)

_compute_proper_precision = make_dispatcher("compute_proper_car_precision")


def _count_matrix_elements(row_count: int, n: int) -> int:
    return row_count * n * n


def _is_gamma_within_bounds(*args: np.ndarray) -> np.ndarray:
    eigenvalues, _, gamma = args[-3:]
    return (gamma[..., None] * eigenvalues < 1).all(axis=-1)


_PROPER_CAR_PARAMS = make_params(
    mu=_VECTOR, area=_ADJACENCY_TABLE, neighbour=_ADJACENCY_TABLE, C=_VECTOR, M=make_array_domain(POSITIVE)
)
CAR_PROPER_FIXED = Distribution(
    name="car.proper.fixed",
    is_internal=True,
    params=(*_PROPER_CAR_PARAMS, *make_params(roots=_ADJACENCY_TABLE, tau=POSITIVE, gamma=REAL)),
    constraints=(Domain("gamma must lie between min.bound and max.bound", _is_gamma_within_bounds),),
    signature="(n),(e),(e),(e),(n),(n),(),()->(n)",
    formulas=Formulas("proper_car_logp"),
    pymc_emitter=lambda *args: make_call(make_runtime_name("create_proper_car"), *args),
    sampler=lambda rng, *args: compile_numpy_function("proper_car_random")(*args, rng=rng),
    mean_formula=lambda mu, *_: mu,
    variance_formula=lambda mu, *args: DMNORM.variance_formula(mu, _compute_proper_precision(*args[:4], *args[5:])),
    field_structure=_build_proper_car_structure,
    has_unconstrained_elements=True,
)
CAR_PROPER_FREE = Distribution(
    name="car.proper.free",
    is_internal=True,
    params=(*_PROPER_CAR_PARAMS, *make_params(tau=POSITIVE, gamma=REAL)),
    signature="(n),(e),(e),(e),(n),(),()->(n)",
    scratch_size=_count_matrix_elements,
    **derive_fields(DMNORM, lambda mu, *args: (mu, _compute_proper_precision(*args))),
    has_mean_parameter=True,
    has_unconstrained_elements=True,
)


def _preprocess_proper_car(*args: OptionalConstant) -> PreprocessedCall:
    """Detect the argument order: (mu, C, adj, num, ...) in the GeoBUGS manual, (adj, C, num, mu, ...) in MultiBUGS."""
    first_arg, c, third_arg, fourth_arg, m = args[:5]
    is_manual_order = (
        third_arg is not None
        and fourth_arg is not None
        and fourth_arg.sum() == len(third_arg)
        and COUNT.contains_values(fourth_arg).all()
    )
    is_multibugs_order = first_arg is not None and third_arg is not None and third_arg.sum() == len(first_arg)
    mean_index, adj, num = (
        (3, first_arg, third_arg) if is_multibugs_order and not is_manual_order else (0, third_arg, fourth_arg)
    )
    area, neighbour = _build_edge_list(adj, num)
    assert num is not None
    for array, expected_length, label in ((c, len(area), "C"), (m, len(num), "M"), (args[mean_index], len(num), "mu")):
        if array is not None and len(array) != expected_length:
            raise ValueError(f"{label} has {len(array)} elements, but adj and num require {expected_length}")
    if c is None or m is None or not (m > 0).all():
        _check_symmetry(area, neighbour, None, len(num), "")
        return CAR_PROPER_FREE, [mean_index, area, neighbour, 1, 4, 5, 6]
    _check_symmetry(area, neighbour, c / m[area], len(num), "C[i,j] / M[i]")
    return CAR_PROPER_FIXED, [
        mean_index,
        area,
        neighbour,
        1,
        4,
        compile_numpy_function("compute_car_eigenvalues")(c, adj, num, m),
        5,
        6,
    ]


CAR_PROPER = Distribution(
    name="car.proper",
    description="Normal with precision tau diag(1 / M) (I - gamma C); the order (adj, C, num, mu, ...) is also read",
    params=make_params(
        mu=_VECTOR,
        C=_VECTOR,
        adj=make_array_domain(ANY_NUMBER),
        num=make_array_domain(ANY_NUMBER),
        M=make_array_domain(POSITIVE),
        tau=POSITIVE,
        gamma=REAL,
    ),
    signature="(a),(e),(b),(c),(n),(),()->(n)",
    formulas=_NO_FORMULAS,
    preprocessor=_preprocess_proper_car,
)


def _build_gaussian_field(
    name: str, description: str, covariance: Callable[..., Any], kernel_params: tuple[Param, ...]
) -> tuple[Distribution, ...]:
    """Return a Gaussian field and its conditional distributions at several new sites and at one new site."""

    def predict_sites(
        mu: Any, x: Any, y: Any, field: Any, old_mu: Any, old_x: Any, old_y: Any, *kernel_args: Any
    ) -> tuple[Any, Any]:
        old_covariance, cross_covariance = (
            covariance(old_x, old_y, old_x, old_y, *kernel_args),
            covariance(old_x, old_y, x, y, *kernel_args),
        )
        return (
            make_dispatcher("compute_kriging_mean")(mu, field - old_mu, old_covariance, cross_covariance),
            make_dispatcher("compute_kriging_covariance")(
                covariance(x, y, x, y, *kernel_args), old_covariance, cross_covariance
            ),
        )

    def predict_site(*args: Any) -> tuple[Any, Any]:
        mean, variance = predict_sites(*map(make_dispatcher("to_vector"), args[:3]), *args[3:])
        return mean[..., 0], 1 / variance[..., 0, 0]

    field_params = (*make_params(mu=_VECTOR, x=_VECTOR, y=_VECTOR, tau=POSITIVE), *kernel_params)
    field_signature = "(n),(n),(n)" + ",()" * (1 + len(kernel_params))
    conditioning_params = (
        Param("field", _VECTOR),
        *(replace(param, name=f"the field's {param.name}") for param in field_params),
    )
    return (
        Distribution(
            name=name,
            description=description,
            params=field_params,
            signature=f"{field_signature}->(n)",
            scratch_size=_count_matrix_elements,
            has_unconstrained_elements=True,
            has_mean_parameter=True,
            has_kriging_entries=True,
            **derive_fields(DMNORM_VCOV, lambda mu, x, y, *kernel_args: (mu, covariance(x, y, x, y, *kernel_args))),
        ),
        Distribution(
            name=f"{name}.pred",
            is_internal=True,
            params=(*field_params[:3], *conditioning_params),
            signature=f"(k),(k),(k),(n),{field_signature}->(k)",
            scratch_size=_count_matrix_elements,
            has_unconstrained_elements=True,
            **derive_fields(DMNORM_VCOV, predict_sites),
        ),
        Distribution(
            name=f"{name}.unipred",
            is_internal=True,
            params=(*make_params(mu=REAL, x=REAL, y=REAL), *conditioning_params),
            signature=f"(),(),(),(n),{field_signature}->()",
            scratch_size=lambda row_count, n: n * (n + row_count),
            **derive_fields(DNORM, predict_site),
        ),
    )


SPATIAL_EXP = _build_gaussian_field(
    "spatial.exp",
    "Gaussian field with covariance exp(-(phi d)^kappa) / tau at distance d",
    make_dispatcher("compute_exponential_covariance"),
    make_params(phi=POSITIVE, kappa=_KAPPA_DOMAIN),
)
SPATIAL_DISC = _build_gaussian_field(
    "spatial.disc",
    "Gaussian field whose correlation is the overlap of two discs of diameter a",
    make_dispatcher("compute_disc_covariance"),
    make_params(a=POSITIVE),
)


def _build_gamma_bound(name: str, eigenvalue_index: int) -> Function:
    return Function(
        name=f"{name}.bound",
        description=f"the {name}imum of car.proper's gamma",
        arg_names=("C", "adj", "num", "M"),
        signature="(e),(e),(n),(n)->()",
        numpy_function=lambda *args: 1 / make_numpy_caller("compute_car_eigenvalues")(*args)[..., eigenvalue_index],
        emitter=lambda *args: 1 / make_call_emitter("compute_car_eigenvalues")(*args)[..., eigenvalue_index],
    )


SPATIAL_DISTRIBUTIONS = (
    *CAR_NORMAL,
    CAR_CONNECTED,
    *CAR_L1,
    *MV_CAR,
    DRW1,
    CAR_PROPER,
    CAR_PROPER_FIXED,
    CAR_PROPER_FREE,
    *SPATIAL_EXP,
    *SPATIAL_DISC,
)
BOUND_FUNCTIONS = (_build_gamma_bound("min", 0), _build_gamma_bound("max", -1))

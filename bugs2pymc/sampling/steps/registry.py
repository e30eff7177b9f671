"""The step methods, in the order in which they claim nodes and in which their kernels run."""

from pkgutil import resolve_name

from bugs2pymc.sampling.steps.interface import StepMethod

STEP_METHODS: list[StepMethod] = [
    resolve_name(f"{__package__}.{module_and_class}")()
    for module_and_class in (
        "enumeration:Enumeration",
        "slice_sampling:SliceSampling",
        "multi_site:MultiSiteMoves",
        "lattice_moves:LatticeMoves",
        "indicator_jumps:IndicatorJumps",
        "interval_moves:IntervalMoves",
        "principal_directions:PrincipalDirections",
        "random_walk:RandomWalk",
        "nuts:Nuts",
    )
]

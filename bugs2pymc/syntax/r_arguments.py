"""R's rule for matching a call's arguments to parameters, which R data files and NIMBLE code both follow."""

from collections.abc import Sequence
from typing import Protocol

from bugs2pymc.errors import Span, make_error


class CallArgument(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def span(self) -> Span: ...


def match_arguments[A: CallArgument](
    args: Sequence[A], function_name: Span, parameter_names: Sequence[str], error_code: str, excess_help: str
) -> dict[str, A]:
    """Return `args` by parameter name. A name or its unique prefix binds first; unnamed arguments fill the rest."""
    arguments: dict[str, A] = {}
    for arg in filter(lambda arg: arg.name, args):
        is_exact = arg.name in parameter_names
        matches = [arg.name] if is_exact else [name for name in parameter_names if name.startswith(arg.name)]
        if len(matches) != 1 or matches[0] in arguments:
            raise make_error(
                error_code,
                f"cannot read the argument {arg.name} of {function_name.text}()",
                arg.span,
                help=f"name each of these at most once: {', '.join(parameter_names)}" * bool(parameter_names),
            )
        arguments[matches[0]] = arg
    unbound_names = [name for name in parameter_names if name not in arguments]
    positional_arguments = [arg for arg in args if not arg.name]
    if len(positional_arguments) > len(unbound_names):
        excess_span = positional_arguments[len(unbound_names)].span
        raise make_error(error_code, f"too many arguments for {function_name.text}()", excess_span, help=excess_help)
    return arguments | dict(zip(unbound_names, positional_arguments, strict=False))

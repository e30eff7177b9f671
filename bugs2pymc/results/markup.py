"""HTML rendering with Jinja templates. All interpolated text is autoescaped."""

from typing import Any

import jinja2

_JINJA_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("bugs2pymc.results"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render_template(template_name: str, **context: Any) -> str:
    return _JINJA_ENVIRONMENT.get_template(template_name).render(context).strip()

"""The documentation site: `sphinx-build -W docs build/site`."""

from jaxstencil import extend

project = "jaxstencil"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_title = project
html_show_copyright = False
myst_heading_anchors = 3
default_role = "literal"
autodoc_default_options = {"members": True}
autodoc_member_order = "bysource"
autodoc_typehints = "none"

# Under its private name, it would be listed as an alias, with no members.
extend.Kernel.__name__ = "Kernel"


def hide_private_constructors(app, what, name, value, options, signature, returns):
    is_private = what == "class" and (signature or "").startswith(("(_", "(*args", "(walk"))
    return ("", returns) if is_private else None


def skip_fields_of_tuples(app, what, name, value, skip, options):
    return skip or (value.__doc__ or "").startswith("Alias for field") or None


def setup(app):
    app.connect("autodoc-process-signature", hide_private_constructors)
    app.connect("autodoc-skip-member", skip_fields_of_tuples)

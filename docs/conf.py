"""Sphinx configuration.

The source directory is the repository root, so that relative links between the manual, the
notebooks and the example scripts work both on the site and in a repository browser.
"""

import inspect
import logging
import sys
from pathlib import Path

from docutils import nodes
from docutils.utils.math.latex2mathml import tex2mathml
from sphinx.application import Sphinx
from sphinx.writers.html5 import HTML5Translator

import bayeshmm

# A dependency of the theme would otherwise enable INFO messages from every library.
logging.basicConfig(level=logging.WARNING, force=True)
# autodoc imports modules by name, and this one is only an attribute of the package.
sys.modules["bayeshmm.patterns"] = bayeshmm.patterns

project = "bayeshmm"
release = bayeshmm.__version__

extensions = ["myst_nb", "numpydoc", "sphinx.ext.autodoc", "sphinx.ext.autosummary"]
autosummary_generate = ["docs/reference.rst"]
root_doc = "docs/index"
include_patterns = ["docs/**", "notebooks/*.ipynb", "CHANGELOG.md", "CONTRIBUTING.md"]
exclude_patterns = [".*", "**/.*", "output", "docs/templates"]
templates_path = [str(Path(__file__).parent / "templates")]

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3

# The slow tests execute the notebooks and the manual. Only the gallery overrides this setting.
nb_execution_mode = "off"
nb_execution_raise_on_error = True
nb_execution_timeout = 600

smartquotes = False
default_role = "code"
autodoc_typehints = "none"
autodoc_preserve_defaults = True
autodoc_member_order = "groupwise"
numpydoc_show_class_members = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"bayeshmm {release}"
html_show_copyright = False
html_copy_source = False
html_static_path = ["static"]
html_css_files = ["site.css"]
html_math_renderer = "mathml"


def render_math(translator: HTML5Translator, node: nodes.math | nodes.math_block) -> None:
    latex = node.astext().replace(r"\log ", r"\,\log\, ")  # browsers do not space function names
    translator.body.append(tex2mathml(latex, as_block=isinstance(node, nodes.math_block)))
    raise nodes.SkipNode


def is_external_member(
    app: Sphinx, kind: str, name: str, member: object, *_: object
) -> bool | None:
    """Skip methods inherited from other libraries. `None` keeps autodoc's own decision."""
    return (
        True if inspect.isfunction(member) and not member.__module__.startswith(project) else None
    )


def setup(app: Sphinx) -> None:
    app.connect("autodoc-skip-member", is_external_member)
    # With MathML, the site needs no network and invalid LaTeX fails the build.
    app.add_html_math_renderer("mathml", (render_math, None), (render_math, None))

"""The plot functions. Importing this package loads Matplotlib.

`plot_data` extracts what is drawn from a `FittedModel`, `time_axis` lays out steps along the x
axis, and `style` has the shared colors, panels and legends. The other modules draw the figures.
"""

from bayeshmm.plots.diagrams import plot_influence, plot_state_diagram, plot_trellis
from bayeshmm.plots.emissions import plot_emissions
from bayeshmm.plots.estimates import plot_estimates
from bayeshmm.plots.residuals import plot_residuals
from bayeshmm.plots.time_series import plot_forecast, plot_states
from bayeshmm.plots.transitions import plot_transition, plot_transition_curves

__all__ = [
    "plot_emissions",
    "plot_estimates",
    "plot_forecast",
    "plot_influence",
    "plot_residuals",
    "plot_state_diagram",
    "plot_states",
    "plot_transition",
    "plot_transition_curves",
    "plot_trellis",
]

"""A plot without the plotly package, which is slow to import and to check a figure."""

from gradio.components.plot import PlotData


def plot_value(figure_json: str) -> PlotData:
    """For a `gr.Plot`, from a figure in Plotly's JSON."""
    return PlotData(type="plotly", plot=figure_json)

"""Results as panels, which the report and the dashboard both show.

A figure is Plotly's plain dictionary: building `graph_objects` would take longer than the simulation does.
"""

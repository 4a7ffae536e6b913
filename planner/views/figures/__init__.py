"""Results as panels, which the report and the dashboard both show. Nothing here runs a simulation.

A figure is Plotly's plain dictionary, because building `graph_objects` would take longer than the simulation does.
"""

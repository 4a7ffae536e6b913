"""Panels as HTML: whole files that work offline, and the same parts for the dashboard."""

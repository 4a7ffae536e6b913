"""Panels as HTML: whole files that work offline, and fragments for the dashboard. Nothing here runs a simulation."""

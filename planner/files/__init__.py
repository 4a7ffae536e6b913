"""Reading and writing files, and reporting bad input. Nothing here knows what a scenario is."""

"""The ops and bytes of one rank. Nothing here knows of hardware or time."""

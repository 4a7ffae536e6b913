"""Who is where? Legal layouts, rank groups, pipeline stages and padded shards."""

"""Why a measured run differs from its prediction."""

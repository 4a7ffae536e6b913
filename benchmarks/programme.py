"""How long it takes to plan programmes and serving, as whole commands. Run with `make bench` on an idle machine."""

from measure import median_cost, show

PLANS = {
    "composer-2.5-programme": ["composer-2.5-programme"],
    "composer-2.5-programme, with every mode of RL": ["composer-2.5-programme", "--rl-modes"],
    "million-h100": ["million-h100"],
    "million-h100, with whole-job restarts": ["million-h100", "--set", "failures.recovery=restart"],
}


def main() -> None:
    for name, words in PLANS.items():
        cost = median_cost("plan", *words)
        show(f"{name} (s)", cost.time_s, at_most=10)
        show(f"{name} (MB)", cost.peak_mb, at_most=500)
    show("the cheapest deployment (s)", median_cost("inference", "kimi-k2.5-serving", "--search").time_s, at_most=5)


if __name__ == "__main__":
    main()

"""How long the shipped programmes take to plan, as whole commands. Run with `make bench` on an idle machine."""

from speed import command_cost

PLANS = {
    "composer-2.5-programme": ["composer-2.5-programme"],
    "million-h100": ["million-h100"],
    "million-h100, with whole-job restarts": ["million-h100", "--set", "failures.recovery=restart"],
}

if __name__ == "__main__":
    for name, words in PLANS.items():
        seconds, megabytes = command_cost("plan", *words)
        missed = "" if seconds <= 10 and megabytes <= 500 else "MISSED"
        print(f"{name:<40}{seconds:>6.1f} s {megabytes:>5.0f} MB  target 10 s and 500 MB  {missed}")

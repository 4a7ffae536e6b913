"""One colour for each quantity, the same in every figure.

The palettes follow those of Okabe and Ito and of Paul Tol. A test checks that colours which share a figure stay
distinct under each kind of colour blindness.
"""

INK = "#1c2733"
MUTED = "#5d6b7a"
GRID = "#e6eaef"
ACCENT = "#0072b2"
ALARM = "#b3400a"
BASELINE = "#9aa5b1"

# The parts of a step's time.
TIME = {
    "compute": "#0072b2",
    "backward": "#1f2466",
    "recompute": "#88ccee",
    "host": "#161616",
    "bubble": "#dddddd",
    "optimizer": "#882255",
    "tp": "#eedd55",
    "cp": "#44aa99",
    "ep": "#c44e00",
    "pp": "#b58cf0",
    "dp": "#e69f00",
    "offload": "#117733",
    "slowest_gpu": "#88aa77",
}
# The parts of a GPU's memory, in the order in which they are stacked.
MEMORY = {
    "weights": "#5544aa",
    "gradients": "#ee8899",
    "optimizer": TIME["optimizer"],
    "activations": "#999933",
    "gathered": "#9cf0c8",
    "buffers": "#117733",
    "runtime": "#6b7785",
    "slack": "#bcc6d6",
}
# For curves that have no colour of their own. Each has a marker too, so that colour is not the only cue.
SERIES = ("#0072b2", "#e69f00", "#44aa99", "#882255", "#88ccee", "#161616")
SERIES_SYMBOLS = ("circle", "square", "diamond", "triangle-up", "triangle-down", "pentagon")


def tint(colour: str, strength: float) -> str:
    """Mix a colour with white. A strength of 1 leaves it as it is, and 0 gives white."""
    channels = bytes.fromhex(colour.removeprefix("#"))
    mixed = [round(255 - (255 - channel) * strength) for channel in channels]
    return "#" + bytes(mixed).hex()

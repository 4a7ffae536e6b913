"""The page's Dash components: the sidebar, the main area, and the stores that the browser's script talks through."""

from dash import dcc, html

from planner.views.dashboard import controls


def component_id(control: str) -> str:
    return "control-" + control.replace(".", "-")


def page_layout() -> html.Div:
    """The main area is empty here: assets/live.js fills it with the HTML that arrives in the "page" store."""
    return html.Div(
        [
            dcc.Location(id="url", refresh=False),
            dcc.Store(id="page"),
            dcc.Store(id="shown"),  # what the controls last showed, and the last address that had an answer
            dcc.Store(id="ask"),  # a request for a deferred part of the page
            dcc.Store(id="reply"),
            html.Div(id="busy", hidden=True),
            _sidebar(),
            html.Main(id="main"),
        ],
        id="app",
    )


def _sidebar() -> html.Aside:
    upload = dcc.Upload("Upload a scenario, script, log, config or profile", id="upload", multiple=True)
    children = [
        html.P("moe-planner", className="brand"),
        _menu(controls.SCENARIO, "Scenario"),
        html.Div(upload, className="wide"),
    ]
    for heading, labels in controls.GROUPS.items():
        children.append(html.H2(heading))
        children += [_menu(key, label) for key, label in labels.items()]
    children.append(_other_keys_box())
    hint = f"In a menu, {controls.CONFLICT} marks a value that needs a second change."
    children.append(html.P(hint, className="small"))
    return html.Aside(children)


def _menu(control: str, label: str) -> html.Div:
    menu_id = component_id(control)
    menu = dcc.Dropdown(id=menu_id, options=[], clearable=False, searchable=control == "model", maxHeight=320)
    css_class = "field wide" if control in ("model", controls.SCENARIO) else "field"
    return html.Div([html.Label(label, htmlFor=menu_id), menu], className=css_class)


def _other_keys_box() -> html.Div:
    box_id = component_id(controls.OTHERS)
    box = dcc.Input(id=box_id, value="", debounce=True, placeholder="stack.loss=fused layout.vpp=2")
    return html.Div([html.Label("Any other keys", htmlFor=box_id), box], className="field wide")

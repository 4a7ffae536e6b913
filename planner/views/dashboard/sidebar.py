"""The page's Dash components. The script in assets/live.js fills them, and hides the menus that a view lacks."""

from dash import dcc, html

from planner.views.dashboard import controls
from planner.views.dashboard.controls import component_id
from planner.views.dashboard.menus import GROUPS, MENUS

MAX_UPLOAD_BYTES = 45 * 10**6  # of all the files of one upload
EXAMPLE_KEYS = "cluster.memory_gib=180"  # legal in every scenario and view
WIDE = ("model", controls.SCENARIO, controls.FOCUS)
MENU_IDS = [component_id(control) for control in (controls.SCENARIO, controls.FOCUS, *MENUS)]


def page_layout() -> html.Div:
    content = [html.Div(id="failure", className="problem", role="alert", hidden=True), html.Main(id="main")]
    return html.Div([html.Div(id="busy"), _sidebar(), html.Div(content, id="content")], id="app")


def _sidebar() -> html.Aside:
    upload = dcc.Upload("Upload a scenario, script, log, config or profile", id="upload", multiple=True)
    limit = {"data-max-bytes": MAX_UPLOAD_BYTES}
    top = [
        _menu(controls.SCENARIO, "Scenario"),
        html.Div([upload, html.Div(id="uploads")], id="upload-area", className="field wide", **limit),  # type: ignore[arg-type]
        _menu(controls.FOCUS, "Phase that the menus change"),
    ]
    children = [html.P("moe-planner", className="brand"), html.Section(top)]
    for heading, group in GROUPS.items():
        children.append(html.Section([html.H2(heading), *(_menu(key, menu.label) for key, menu in group.items())]))
    hint = html.P(f"In a menu, {controls.CONFLICT} marks a value that needs a second change.", className="small")
    children.append(html.Section([_other_keys_box(), hint], id="last-controls"))
    return html.Aside(children)


def _menu(control: str, label: str) -> html.Div:
    menu_id = component_id(control)
    menu = dcc.Dropdown(id=menu_id, options=[], clearable=False, searchable=control == "model", maxHeight=320)
    css_class = "field menu wide" if control in WIDE else "field menu"
    return html.Div([html.Label(label, htmlFor=menu_id), menu], id=f"{menu_id}-field", className=css_class, hidden=True)


def _other_keys_box() -> html.Div:
    box_id = component_id(controls.OTHERS)
    box = dcc.Input(id=box_id, value="", placeholder=EXAMPLE_KEYS)
    return html.Div([html.Label("Any other keys", htmlFor=box_id), box], className="field wide")
